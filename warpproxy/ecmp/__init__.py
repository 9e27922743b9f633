"""For a Linux router: keeps its ECMP routes on the gateways that are fit. See docs/scaling.md."""
