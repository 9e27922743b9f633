"""The packet path: order, tunnels in transit, and repair between a pair of gateways."""
