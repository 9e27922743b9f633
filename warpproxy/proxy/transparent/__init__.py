"""--gateway and --sidecar: connections that were not addressed to the proxy."""
