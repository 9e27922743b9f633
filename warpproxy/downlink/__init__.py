"""Keeps the queue of downloads short through the windows that we offer. It does no I/O."""
