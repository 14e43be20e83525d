"""The real services on virtual time and faulty in-memory planes, from one seed, judged by a checker."""
