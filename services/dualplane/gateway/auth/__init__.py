"""Who is calling, what they may do, and what they may be shown."""
