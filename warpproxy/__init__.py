"""A transparent TCP performance proxy that tells jitter from congestion."""
