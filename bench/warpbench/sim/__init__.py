"""A deterministic simulator that drives the shipped law, classifier and controller."""
