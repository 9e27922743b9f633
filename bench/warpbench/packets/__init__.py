"""Tunnels and datagrams between two sites, with and without the packet path."""
