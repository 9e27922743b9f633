"""[admin]: where the admin server listens, and who may use it."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    SecretStr,
    model_validator,
)

from warpproxy.config.section import Section
from warpproxy.config.values import Address

_TOKEN = re.compile(r"[!-~]{16,512}")
_MAX_TOKEN_FILE_BYTES = 4096


def _parse_listen(value: object) -> Address | None:
    """None turns the server off."""
    if value is None or value is False or str(value).strip().lower() == "off":
        return None
    return Address.parse(value)


def _parse_host_name(name: str) -> str:
    try:
        return Address.parse(f"{name}:0").host.removesuffix(".")
    except ValueError:
        raise ValueError(f"{name!r} is not a host name: give it with no port or wildcard") from None


_Listen = Annotated[
    Address | None,
    PlainValidator(_parse_listen),
    PlainSerializer(lambda address: str(address or "off"), when_used="json"),
]
_HostName = Annotated[str, AfterValidator(_parse_host_name)]


class AdminConfig(Section):
    """On loopback and read-only, unless it is given a token."""

    restart_only = ("listen",)

    listen: _Listen = Address("127.0.0.1", 9470)
    #: In place of `token_file`: 16 to 512 ASCII characters.
    token: SecretStr | None = None
    token_file: Path | None = None
    #: More names for the `Host` header.
    allowed_hosts: tuple[_HostName, ...] = Field(default=(), max_length=256)
    #: Serve `/metrics`, which names peers, with no token.
    public_metrics: bool = False
    #: Paths with metrics of their own.
    max_metric_paths: int = Field(default=64, ge=0, le=1024)

    def read_token(self) -> str | None:
        """Raises ValueError, in words that never show the token."""
        if self.token_file is not None:
            token = _read_token_file(self.token_file)
        elif self.token is not None:
            token = self.token.get_secret_value().strip()
        else:
            return None
        if not _TOKEN.fullmatch(token):
            raise ValueError(
                "the token must be 16 to 512 ASCII characters with no spaces: "
                "make one with `openssl rand -hex 16`"
            )
        return token

    @model_validator(mode="after")
    def _require_token_off_loopback(self) -> Self:
        if self.token is not None and self.token_file is not None:
            raise ValueError("both token and token_file are set: keep one")
        if self.read_token() is None and self.listen and not _is_loopback(self.listen):
            raise ValueError(
                f"{self.listen} is not a loopback address, so it needs a token: "
                "give --admin-token-file or set WARPPROXY_ADMIN_TOKEN"
            )
        return self


def _is_loopback(address: Address) -> bool:
    return address.ip.is_loopback if address.ip else address.host == "localhost"


def _read_token_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_TOKEN_FILE_BYTES).decode("utf-8-sig", "replace").strip()
    except OSError as error:
        raise ValueError(f"cannot read the token file {path}: {error.strerror}") from None
