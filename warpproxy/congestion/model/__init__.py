"""What a bottleneck is like. Each estimate has one owner, and no model knows another."""
