"""How long connect() and the first exchange take while connections arrive at random."""

import random
import select
import socket
import time
from contextlib import suppress
from typing import NamedTuple

_MESSAGE = bytes(64)
_GIVE_UP_S = 5


class Times(NamedTuple):
    connects_s: list[float]
    #: From the first write to its answer.
    exchanges_s: list[float]


def time_connects(address: tuple[str, int], per_s: float, duration_s: float) -> Times:
    """Each connection asks, reads to the end and closes."""
    chance = random.Random(1)
    times = Times([], [])
    asked_at_s: dict[int, float] = {}
    clients: dict[int, socket.socket] = {}
    dialled_at_s: dict[int, float] = {}
    due_s = time.monotonic()
    end_s = due_s + duration_s
    with select.epoll() as epoll:
        while due_s < end_s or clients:
            now_s = time.monotonic()
            if now_s > end_s + _GIVE_UP_S:
                raise TimeoutError(f"{len(clients)} connections did not finish")
            if due_s <= now_s and due_s < end_s:
                due_s += chance.expovariate(per_s)
                client = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                clients[client.fileno()] = client
                epoll_wait_s = 0.0
                dialled_at_s[client.fileno()] = time.monotonic()
                client.connect_ex(address)
                epoll.register(client, select.EPOLLOUT)
            else:
                epoll_wait_s = due_s - now_s if due_s < end_s else 0.1
            # epoll's own timeout counts whole milliseconds.
            select.select([epoll], [], [], epoll_wait_s)
            ready = epoll.poll(0)
            now_s = time.monotonic()
            for fd, _ in ready:
                if fd in dialled_at_s:
                    times.connects_s.append(now_s - dialled_at_s.pop(fd))
                    asked_at_s[fd] = time.monotonic()
                    clients[fd].send(_MESSAGE)
                    epoll.modify(fd, select.EPOLLIN)
                else:
                    if fd in asked_at_s:
                        times.exchanges_s.append(now_s - asked_at_s.pop(fd))
                    with suppress(BlockingIOError):
                        if not clients[fd].recv(len(_MESSAGE)):
                            clients.pop(fd).close()
    return times
