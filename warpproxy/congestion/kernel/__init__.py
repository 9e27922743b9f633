"""The edge: the eBPF program, TCP_INFO and the control thread."""
