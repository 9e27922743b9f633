"""Which flows and paths share a bottleneck, and how they divide its rate."""
