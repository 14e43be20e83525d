"""How tenants share the pool: guarantees, ceilings, lending, taking back, and usage.

A tenant is an owner of what its guarantee covers, and a borrower of what it uses beyond that.
"""
