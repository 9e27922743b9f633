"""Who may ask the admin server what. Pure decisions on a request's method, path and headers."""

import base64
import hmac
import re
from dataclasses import dataclass
from http import HTTPStatus
from ipaddress import ip_address

_PROBES = frozenset({"/healthz", "/readyz", "/inservice"})
_READ_METHODS = frozenset({"GET", "HEAD"})
_HOST_HEADER = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:\[\]]+))(?::[0-9]*)?")


@dataclass(frozen=True, slots=True)
class Refusal:
    status: HTTPStatus
    reason: str


@dataclass(frozen=True, slots=True)
class Guard:
    token: str | None
    on_loopback: bool
    allowed_hosts: frozenset[str]
    public_metrics: bool = False

    def check(
        self, method: str, path: str, host: str | None, authorization: str | None
    ) -> Refusal | None:
        reads = method in _READ_METHODS
        if reads and path in _PROBES:
            return None
        if not self._knows_host(host or ""):
            return Refusal(
                HTTPStatus.FORBIDDEN,
                "unknown Host header: use an IP address, or add the name to admin.allowed_hosts",
            )
        if reads and (self.on_loopback or (self.public_metrics and path == "/metrics")):
            return None
        if self.token is None:
            return Refusal(
                HTTPStatus.FORBIDDEN,
                "the admin server is read-only: start the proxy with admin.token_file "
                "or WARPPROXY_ADMIN_TOKEN set",
            )
        # A browser repeats Basic credentials by itself, even for another site's form.
        offered = _offered_token(authorization or "", accept_basic=reads)
        if not hmac.compare_digest(offered, self.token.encode()):
            return Refusal(
                HTTPStatus.UNAUTHORIZED,
                "the admin token is missing or wrong: send it as 'Authorization: Bearer TOKEN'",
            )
        return None

    def _knows_host(self, header: str) -> bool:
        """DNS rebinding needs a name, so any address will do, and only the names we were told."""
        match = _HOST_HEADER.fullmatch(header)
        if match is None:
            return False
        host = (match["v6"] or match["name"]).lower().removesuffix(".")
        if host == "localhost" or host in self.allowed_hosts:
            return True
        try:
            ip_address(host)
        except ValueError:
            return False
        return True


def _offered_token(authorization: str, *, accept_basic: bool) -> bytes:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode(errors="replace")
    if scheme.lower() == "basic" and accept_basic:
        try:
            return base64.b64decode(credentials.strip(), validate=True).partition(b":")[2]
        except ValueError:
            return b""
    return b""
