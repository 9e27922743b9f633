"""The networks of namespaces that a scenario is played on."""
