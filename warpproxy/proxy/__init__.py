"""Front ends: they accept connections, dial their servers and hand the pairs to the relay."""
