"""The gateway's periodic work. `wiring.py` lists every controller, and no route starts or calls one."""
