"""--forward: listeners that relay to a fixed target."""
