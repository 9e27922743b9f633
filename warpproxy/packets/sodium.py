"""The system's libsodium, whose XChaCha20-Poly1305 authenticates a pair's frames."""

import ctypes

from warpproxy.errors import WarpproxyError
from warpproxy.packets._session import Session

_NAMES = ("libsodium.so.23", "libsodium.so.26")


def new_session(key: bytes) -> Session:
    library = _load()
    seal, verify = (
        ctypes.cast(library[f"crypto_aead_xchacha20poly1305_ietf_{verb}_detached"], ctypes.c_void_p)
        for verb in ("encrypt", "decrypt")
    )
    return Session(key, seal.value or 0, verify.value or 0)


def _load() -> ctypes.CDLL:
    for name in _NAMES:
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        if library.sodium_init() >= 0:
            return library
    raise WarpproxyError("--pair needs libsodium: install the package libsodium23")
