"""The key file of a pair.

Version 1 is one key of 64 hex digits. Version 2 has a key on each line, each with an optional name,
and allows comments. Files of either can be joined with `cat`.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

from warpproxy.config.limited import read_limited
from warpproxy.errors import WarpproxyError

FORMAT_VERSION = 2
MAX_KEYS = 256
NAME_RULE = "use up to 63 letters, digits, dots, dashes and underscores"


@dataclass(frozen=True)
class PairKey:
    secret: bytes = field(repr=False)
    name: str = field(default="", compare=False)


def is_key_name(text: str) -> bool:
    # Too short for a second key, which must never be shown as a name.
    return bool(re.fullmatch(r"[A-Za-z0-9._-]{1,63}", text))


def read_keys(path: Path) -> list[PairKey]:
    """In the file's order. Raises ValueError, in words that never show a key."""
    try:
        data = read_limited(path, f"the key file {path}")
    except WarpproxyError as error:
        raise ValueError(str(error)) from None
    keys = []
    for number, line in enumerate(data.decode("utf-8", "replace").splitlines(), 1):
        match line.removeprefix("\ufeff").partition("#")[0].split():
            case []:
                pass
            case ["version", version]:
                if version not in ("1", str(FORMAT_VERSION)):
                    raise ValueError(f"{path} has a format that is too new: upgrade warpproxy")
            case [digits, *words] if re.fullmatch(r"[0-9a-fA-F]{64}", digits):
                if words and not is_key_name(" ".join(words)):
                    raise ValueError(f"line {number} of {path} has a bad name: {NAME_RULE}")
                keys.append(PairKey(bytes.fromhex(digits), "".join(words)))
            case _:
                raise ValueError(
                    f"line {number} of {path} must hold 64 hex digits: "
                    "make a key with `warpproxy keygen`"
                )
    if not 1 <= len(keys) <= MAX_KEYS:
        raise ValueError(
            f"{path} must hold from 1 to {MAX_KEYS} keys of 64 hex digits, and has {len(keys)}: "
            "make one with `warpproxy keygen`"
        )
    return list(dict.fromkeys(keys))
