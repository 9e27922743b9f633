"""A connection between two sockets of the test, either direct or through a proxy."""

import contextlib
import fcntl
import random
import socket
import struct
import termios
import threading
from concurrent.futures import Future

from support import free_port
from support.capture import Network
from warpbench.namespaces import Namespace
from warpbench.proxy_process import ProxyProcess

TIMEOUT_S = 20
PUMPS = {"splice": {}, "copy": {"WARPPROXY_RELAY_SPLICE": "false"}}


class Wire:
    """Clients dial `address` from `namespace`, and come out at `listener`."""

    def __init__(self, listener, address, namespace=None, proxy=None):
        self.listener, self.address, self.namespace, self.proxy = (
            listener,
            address,
            namespace,
            proxy,
        )
        self._sockets = []
        listener.settimeout(TIMEOUT_S)

    def dial(self):
        with self.namespace.entered() if self.namespace else contextlib.nullcontext():
            self._sockets.append(socket.create_connection(self.address, TIMEOUT_S))
        return self._sockets[-1]

    def accept(self):
        server, _ = self.listener.accept()
        server.settimeout(TIMEOUT_S)
        self._sockets.append(server)
        return server

    def connect(self):
        return self.dial(), self.accept()

    def flows(self):
        return self.proxy.get_json("/api/v1/flows")["flows"]

    def flow_count(self):
        return self.proxy.get_json("/api/v1/status")["flows"]

    def metric(self, sample):
        """The value of a sample, written as on /metrics."""
        lines = self.proxy.get("/metrics")[1].splitlines()
        return float(dict(line.rsplit(" ", 1) for line in lines)[sample])

    def reset_all(self):
        while self._sockets:
            reset(self._sockets.pop())


@contextlib.contextmanager
def direct_wire():
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        wire = Wire(listener, listener.getsockname())
        yield wire
        wire.reset_all()


@contextlib.contextmanager
def forward_wire(*arguments, env=None, target_host="127.0.0.1"):
    with direct_wire() as wire, Namespace.current() as namespace:
        port = free_port()
        forward = f"127.0.0.1:{port}={target_host}:{wire.address[1]}"
        wire.arguments = ["--forward", forward, *map(str, arguments)]
        wire.address = ("127.0.0.1", port)
        with ProxyProcess(namespace, wire.arguments, env) as wire.proxy:
            try:
                wire.proxy.wait_ready(30)
                yield wire
                assert "Traceback" not in wire.proxy.log
            finally:
                wire.reset_all()
                print(wire.proxy.log)


@contextlib.contextmanager
def captured_wire(place, env=None):
    """Through a gateway, or a sidecar: see support.capture.PLACES."""
    with contextlib.ExitStack() as stack:

        def start_proxy(*arguments, namespace, env, wait=True):
            proxy = stack.enter_context(ProxyProcess(namespace, arguments, env))
            stack.callback(lambda: print(proxy.log))
            if wait:
                proxy.wait_ready(30)
            return proxy

        network = Network(lambda: stack.enter_context(Namespace()), start_proxy)
        listener = stack.enter_context(network).listen()
        wire = Wire(listener, listener.getsockname(), network.client)
        wire.proxy = network.start(place, env=env)
        stack.callback(wire.reset_all)
        yield wire
        assert wire.metric("warpproxy_flows_opened_total") > 0
        assert "Traceback" not in wire.proxy.log


def reset(sock):
    if sock.fileno() >= 0:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.close()


def payload(size, seed=0):
    return random.Random(seed).randbytes(size)


def read_to_end(sock):
    """All that arrives, and how it ends: "end" or "reset"."""
    data = bytearray()
    try:
        while part := sock.recv(1 << 18):
            data += part
    except ConnectionResetError:
        return bytes(data), "reset"
    return bytes(data), "end"


def read_exactly(sock, size):
    data = bytearray()
    while len(data) < size:
        part = sock.recv(size - len(data))
        assert part, f"the stream ended after {len(data)} of {size} bytes"
        data += part
    return bytes(data)


def _ioctl(sock, request):
    return struct.unpack("i", fcntl.ioctl(sock, request, bytes(4)))[0]


def unacknowledged_bytes(sock):
    return _ioctl(sock, termios.TIOCOUTQ)


def unread_bytes(sock):
    return _ioctl(sock, termios.FIONREAD)


def fill(sock, data, quiet_s=0.15):
    """Send from `data` until the connection takes no more. Returns how much it took."""
    sent = 0
    sock.settimeout(quiet_s)
    with contextlib.suppress(TimeoutError):
        while sent < len(data):
            sent += sock.send(memoryview(data)[sent:])
    sock.settimeout(TIMEOUT_S)
    return sent


def in_background(function, *arguments):
    """A Future, on a thread that cannot hold up the end of the run."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def send_and_end(sock, data):
    sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)


def assert_works(client, server):
    client.sendall(b"ping")
    assert read_exactly(server, 4) == b"ping"
