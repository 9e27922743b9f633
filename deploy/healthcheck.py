"""The image's health check: exits with 0 if /healthz, or the route given, answers 200.

It finds the admin server through WARPPROXY_ADMIN, so set the address there and not by a flag.
"""

import contextlib
import http.client
import os
import sys


def problem(route: str) -> str | None:
    address = os.environ.get("WARPPROXY_ADMIN") or "127.0.0.1:9470"
    host, _, port = address.rpartition(":")
    host = {"0.0.0.0": "127.0.0.1", "[::]": "::1"}.get(host, host.strip("[]"))
    try:
        with contextlib.closing(http.client.HTTPConnection(host, int(port), timeout=3)) as server:
            server.request("GET", route)
            response = server.getresponse()
            return None if response.status == 200 else response.read().decode(errors="replace")
    except (OSError, ValueError, http.client.HTTPException) as error:
        return f"no answer from the admin server at {address}: {error}"


if __name__ == "__main__":
    sys.exit(problem(sys.argv[1] if sys.argv[1:] else "/healthz"))
