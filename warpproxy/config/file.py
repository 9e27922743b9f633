"""Reads a TOML config as editors really save it."""

import codecs
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from warpproxy.config.limited import read_limited
from warpproxy.config.root import FORMAT_VERSION
from warpproxy.errors import WarpproxyError

#: The parser's time grows with the square of a key's parts. No setting has more than two.
_MOST_KEY_PARTS = 16
# Strings and comments, in the order in which TOML tells them apart. One may lack its end.
_FREE_TEXT = re.compile(
    r"""\"{3}(?:[^"\\]|\\.|"(?!""))*+"{0,5}|'{3}(?:[^']|'(?!''))*+'{0,5}"""
    r"""|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#[^\n]*+""",
    re.DOTALL,
)
_DEEP_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{_MOST_KEY_PARTS}}}")


def read_file(path: Path) -> dict[str, Any]:
    """The file's tables, with keys in their canonical spelling."""
    raw = read_limited(path, f"the config {path}")
    try:
        table: dict[str, Any] = _canonical(_parse(_decode(raw)))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise WarpproxyError(f"{path}: line {line} is not UTF-8: save the file as UTF-8") from None
    except RecursionError:
        raise WarpproxyError(f"{path} is nested too deeply to be a config") from None
    except tomllib.TOMLDecodeError as error:
        hint = _hint(_decode(raw), str(error))
        raise WarpproxyError(f"{path} is not valid TOML: {error}{hint}") from None
    except ValueError as error:
        raise WarpproxyError(f"{path} is not valid TOML: {error}") from None
    version = table.get("version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        raise WarpproxyError(
            f"{path} has version {version!r}, and this warpproxy reads version {FORMAT_VERSION}: "
            "correct the file or upgrade warpproxy"
        )
    return table


def _decode(raw: bytes) -> str:
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(_FREE_TEXT.sub("", text)):
        raise ValueError(f"a key has over {_MOST_KEY_PARTS} dotted parts, and no setting has")
    return tomllib.loads(text)


def _hint(text: str, error: str) -> str:
    """Names what pasting from a page brings along. The line is not quoted: it may hold a token."""
    place = re.search(r"at line (\d+), column (\d+)", error)
    rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :] if place else ""
    if rest.startswith("```"):
        return ": remove the Markdown fence"
    if not rest[:1].isascii():
        return f": replace the {unicodedata.name(rest[0], 'character').lower()} with plain ASCII"
    return ""


def _canonical(value: Any) -> Any:
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if not isinstance(value, dict):
        return value
    table = {}
    for spelling, item in value.items():
        key = spelling.lower().replace("-", "_")
        if key in table:
            raise ValueError(f"{key!r} is set twice, in different spellings")
        table[key] = _canonical(item)
    return table
