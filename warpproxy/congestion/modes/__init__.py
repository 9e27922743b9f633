"""What to do about a verdict: one file for each mode."""
