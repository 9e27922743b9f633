"""The checks of `warpproxy doctor`. They change nothing."""
