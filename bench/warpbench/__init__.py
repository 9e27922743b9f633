"""Measures warpproxy beside stock TCP on degraded links."""
