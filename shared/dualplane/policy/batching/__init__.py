"""How a worker uses its devices: which takes the next batch, and which model gives up GPU memory."""
