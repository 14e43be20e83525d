"""Images in, predictions out. Nothing here knows of brokers or streams."""
