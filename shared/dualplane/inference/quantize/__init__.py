"""Makes a copy of a model that computes in 8-bit integers, and measures what that gains and loses."""
