"""Tables and pages, drawn from a results file alone."""
