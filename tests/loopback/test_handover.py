"""A new process takes over, and no flow notices."""

import contextlib
import os
import re
import select
import signal
import socket
import threading

import pytest

from support import require_root, run_script, wait_until
from support.wires import (
    PUMPS,
    TIMEOUT_S,
    Wire,
    assert_works,
    fill,
    forward_wire,
    in_background,
    payload,
    read_exactly,
    read_to_end,
    reset,
    send_and_end,
    unacknowledged_bytes,
)
from warpproxy.handover import HandoverError, Predecessor, Successor, listen_for_successors
from warpproxy.handover.channel import address_of

BULK = payload(24 << 20)


@pytest.mark.parametrize("pump", PUMPS)
def test_flows_in_every_state_survive(start_proxy, pump):
    with forward_wire(env=PUMPS[pump]) as wire:
        idle = [wire.connect() for _ in range(150)]
        half_closed, stalled, cut, streaming = (wire.connect() for _ in range(4))
        send_and_end(half_closed[0], b"question")
        stalled_bytes = fill(stalled[0], BULK, 0.1)
        stalled[0].shutdown(socket.SHUT_WR)
        cut_bytes = fill(cut[1], BULK, 0.1) - unacknowledged_bytes(cut[1])
        reset(cut[1])
        done = threading.Event()

        def stream():
            while not done.wait(0.002):
                sending = in_background(streaming[0].sendall, BULK[:300_001])
                assert read_exactly(streaming[1], 300_001) == BULK[:300_001]
                sending.result()

        def churn():
            while not done.wait(0.002):
                client, server = wire.connect()
                with client, server:
                    assert_works(client, server)

        traffic = [in_background(stream), in_background(churn)]
        old = wire.proxy
        try:
            new = start_proxy(*wire.arguments, "--take-over", old.process.pid, env=PUMPS[pump])
            assert old.process.wait(TIMEOUT_S) == 0
        finally:
            done.set()
        for work in traffic:
            work.result(TIMEOUT_S)

        for pair in idle:
            assert_works(*pair)
        assert read_to_end(half_closed[1]) == (b"question", "end")
        send_and_end(half_closed[1], b"answer")
        assert read_to_end(half_closed[0]) == (b"answer", "end")
        assert read_to_end(stalled[1]) == (BULK[:stalled_bytes], "end")
        data, ending = read_to_end(cut[0])
        assert (data[:cut_bytes], ending) == (BULK[:cut_bytes], "reset")
        assert_works(*wire.connect())
        flows = new.get_json("/api/v1/flows?limit=1000")["flows"]
        assert stalled_bytes in [flow["bytes_to_server"] for flow in flows]


def test_a_client_that_woke_only_the_old_process_is_served(start_proxy):
    """The test is the old process: it takes the one wake-up as it stops accepting."""
    with (
        socket.create_server(("127.0.0.1", 0)) as shared,
        socket.create_server(("127.0.0.1", 0)) as target,
        listen_for_successors() as door,
        select.epoll() as poller,
    ):
        wire = Wire(target, shared.getsockname())
        listen, to = (f"127.0.0.1:{sock.getsockname()[1]}" for sock in (shared, target))
        poller.register(shared, select.EPOLLIN | select.EPOLLEXCLUSIVE)
        woken = in_background(poller.poll, TIMEOUT_S)

        def hand_over():
            door.settimeout(TIMEOUT_S)
            with contextlib.closing(Successor(door.accept()[0])) as successor:
                successor.offer({f"forward {listen}": shared}, flow_count=0)
                client = wire.dial()
                assert woken.result(TIMEOUT_S)
                successor.send({"kind": "done"})
                successor.receive("received")
            return client

        handing_over = in_background(hand_over)
        start_proxy("--forward", f"{listen}={to}", "--take-over", os.getpid())
        with handing_over.result(TIMEOUT_S) as client, wire.accept() as server:
            assert_works(client, server)


def test_sigusr2_upgrades_in_place_and_tells_systemd(tmp_path, own_namespace):
    file = tmp_path / "warpproxy.toml"
    file.write_text("congestion = 'auto'")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(TIMEOUT_S)
        with forward_wire("--config", file, env={"NOTIFY_SOCKET": systemd.getsockname()}) as wire:
            pair = wire.connect()
            assert systemd.recv(100) == b"READY=1"
            file.write_text("congestion = 'wrong'")
            wire.proxy.process.send_signal(signal.SIGUSR2)
            wait_until(lambda: "ended with status 1; this one goes on" in wire.proxy.log, 30)

            file.write_text("congestion = 'cubic'")
            wire.proxy.process.send_signal(signal.SIGUSR2)
            assert systemd.recv(100) == b"READY=1"
            pid = int(re.fullmatch(rb"MAINPID=(\d+)", systemd.recv(100))[1])
            try:
                assert wire.proxy.process.wait(TIMEOUT_S) == 0
                assert_works(*pair)
                assert wire.proxy.get_json("/api/v1/status")["algorithm"] == "cubic"
                legs = f"sport = :{wire.address[1]} or dport = :{wire.listener.getsockname()[1]}"
                sockets = own_namespace.run(f"ss -tniH state established ( {legs} )")
                assert sockets.count(" cubic ") == 2
            finally:
                os.kill(pid, signal.SIGKILL)


@pytest.mark.slow
def test_the_old_process_goes_on_if_the_new_one_fails():
    with forward_wire() as wire:
        pid = wire.proxy.process.pid
        sender, reader = wire.connect()
        sent = fill(sender, BULK, 0.1)
        busy = f"127.0.0.1:{wire.listener.getsockname()[1]}=a:1"
        arguments = [*wire.arguments, "--admin", "off", "--take-over", pid]
        done = run_script("warpproxy", "run", *arguments, "--forward", busy)
        assert (done.returncode, "stop what uses the port" in done.stderr) == (1, True)

        # This one dies with the flows in its hands.
        with contextlib.closing(Predecessor.connect(pid)) as old:
            inherited = old.take_sockets(max_flows=100)
            old.send({"kind": "ready"})
            _, sockets = old.receive("flows")
            assert len(sockets) == 2
            for sock in (*sockets, *inherited.values()):
                sock.close()
        wait_until(lambda: wire.proxy.log.count("the handover failed") == 2)

        assert read_exactly(reader, sent) == BULK[:sent]
        assert_works(*wire.connect())
        assert wire.proxy.get("/readyz")[0] == 200
        with (
            contextlib.closing(Predecessor.connect(pid)) as old,
            pytest.raises(HandoverError, match="has 2 flows, and this one has room for 1"),
        ):
            old.take_sockets(max_flows=1)


def test_another_user_gets_nothing():
    require_root()
    with forward_wire() as wire, socket.socket(socket.AF_UNIX) as stranger:
        os.seteuid(65534)
        try:
            stranger.connect(address_of(wire.proxy.process.pid))
        finally:
            os.seteuid(0)
        assert stranger.recv(100) == b""
        wait_until(lambda: "runs as user 65534" in wire.proxy.log)
        assert_works(*wire.connect())
