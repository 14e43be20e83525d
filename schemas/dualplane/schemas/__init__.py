"""Every message, record and file format of dualplane. No I/O happens here."""
