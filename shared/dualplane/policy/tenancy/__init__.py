"""How tenants share the pool: guarantees, ceilings, lending, taking back, and usage."""
