"""A simulated site: the real services on virtual time and faulty links, and the checker that judges them."""
