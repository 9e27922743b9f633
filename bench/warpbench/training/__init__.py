"""Real PyTorch jobs over degraded links, each rank in its own namespace."""
