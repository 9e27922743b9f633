"""Reads a file that a user has named, which may be the wrong one and of any size."""

from pathlib import Path

from warpproxy.errors import WarpproxyError

MAX_FILE_BYTES = 1 << 20


def read_limited(path: Path, name: str) -> bytes:
    """`name` is what to call the file if it cannot be read."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise WarpproxyError(f"cannot read {name}: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise WarpproxyError(f"{path} is over the limit of 1 MiB: is it the right file?")
    return raw
