"""How long a job will run, from the jobs before it. Only `network` and `training` import PyTorch."""
