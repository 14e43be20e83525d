"""What the gateway's REST API takes and returns."""
