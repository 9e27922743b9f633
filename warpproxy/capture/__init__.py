"""What the proxy puts into the kernel's packet path: nftables rules, routes and the lease."""
