"""How a worker fills its devices: whose frames run next, and which device takes how many."""
