"""Which frames run next, on which device, and at what rate for each stream and tenant."""
