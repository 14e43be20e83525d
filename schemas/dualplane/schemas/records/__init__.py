"""What the cluster stores in the control plane, one record a key."""
