"""The commands; `main.py` lists where each is. What needs more than the base install is imported when it runs."""
