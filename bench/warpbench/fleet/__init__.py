"""Several gateways between two routers."""
