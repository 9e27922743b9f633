"""Is the proxy helping? A control group, the measurement of both groups, and their history."""
