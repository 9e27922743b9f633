"""The transparent modes, measured with unmodified iperf3 beside --forward and direct CUBIC."""
