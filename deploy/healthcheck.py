"""The image's health check: exits with 0 if /healthz, or the route given, answers 200.

It finds the admin server through WARPPROXY_ADMIN, so set the address there and not by a flag.
"""

import http.client
import os
import sys

address = os.environ.get("WARPPROXY_ADMIN") or "127.0.0.1:9470"
host, _, port = address.rpartition(":")
host = {"0.0.0.0": "127.0.0.1", "[::]": "::1"}.get(host, host.strip("[]"))
try:
    connection = http.client.HTTPConnection(host, int(port), timeout=3)
    connection.request("GET", sys.argv[1] if sys.argv[1:] else "/healthz")
    response = connection.getresponse()
except (OSError, ValueError, http.client.HTTPException) as error:
    sys.exit(f"no answer from the admin server at {address}: {error}")
if response.status != 200:
    sys.exit(response.read().decode(errors="replace"))
