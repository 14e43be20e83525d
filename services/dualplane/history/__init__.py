"""The history service: stores events, pictures, counts and uptime, and answers questions about them."""
