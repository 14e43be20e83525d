"""What services say to each other on the control plane."""
