"""The traffic that a scenario plays, and the figures that it gives."""
