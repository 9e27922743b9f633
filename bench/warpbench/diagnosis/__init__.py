"""Checks of the proxy's diagnosis against faults that are known."""
