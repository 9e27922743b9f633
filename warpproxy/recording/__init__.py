"""Recordings of a path: their format, and playing them back."""
