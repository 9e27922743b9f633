"""The checks of `warpproxy doctor`. They leave the host as they found it."""
