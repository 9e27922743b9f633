from array import array
from collections.abc import Iterable

# Times are those of time.monotonic_ns().

def stream(descriptors: Iterable[int], sending: bool, until_ns: int) -> int:
    """Fill non-blocking sockets, or empty them without copying. Returns the bytes."""

def echo(fd: int) -> None:
    """Send back what comes on a blocking socket, until it ends."""

def ping(fd: int, until_ns: int, times_ns: array[int]) -> int:
    """Time 64-byte round trips on a blocking socket. Returns how many."""

def answer(listener_fd: int, stop_fd: int) -> None:
    """Accept, echo one message and close, until `stop_fd` is readable."""

def churn(address: bytes, concurrency: int, until_ns: int) -> tuple[int, int]:
    """Connect to a packed sockaddr, ask and read to the end. Returns successes and failures."""
