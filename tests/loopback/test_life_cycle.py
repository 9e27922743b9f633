"""Start, reload, stop and restart, as an operator does them."""

import hashlib
import http.server
import json
import signal
import socket
import subprocess
import threading

import pytest

from support import free_port, require_programs, run_script, wait_until
from support.wires import (
    Wire,
    assert_works,
    direct_wire,
    fill,
    forward_wire,
    payload,
    read_to_end,
    reset,
    send_and_end,
)
from warpbench.proxy_process import installed_script


def is_refused(address):
    try:
        # By a reset, since a probe that got through would stay half open, and hold up the drain.
        reset(socket.create_connection(address))
    except (ConnectionRefusedError, ConnectionResetError):
        return True
    return False


def test_sigterm_lets_flows_finish_and_waits_for_their_delivery():
    with forward_wire() as wire:
        client, server = wire.connect()
        assert_works(client, server)
        wire.proxy.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "draining 1 flows" in wire.proxy.log)
        wait_until(lambda: is_refused(wire.address))
        assert wire.proxy.get("/readyz")[0] == 503
        send_and_end(client, b"question")
        assert read_to_end(server) == (b"question", "end")
        reply = payload(24 << 20)
        sent = fill(server, reply)
        server.close()
        assert read_to_end(client) == (reply[:sent], "end")
        assert wire.proxy.process.wait(10) == 0


@pytest.mark.parametrize(
    ("timeout_s", "second_signal", "status"), [(0.2, 0, 0), (60, signal.SIGINT, 0), (60, 9, -9)]
)
def test_flows_that_are_cut_see_a_reset(start_proxy, timeout_s, second_signal, status):
    with forward_wire("--drain-timeout", timeout_s) as wire:
        pair = wire.connect()
        assert_works(*pair)
        wire.proxy.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "draining" in wire.proxy.log)
        wire.proxy.process.send_signal(second_signal)
        assert wire.proxy.process.wait(10) == status
        assert [read_to_end(sock) for sock in pair] == [(b"", "reset")] * 2


@pytest.mark.slow
def test_a_restart_after_kill_9_beside_another_proxy(start_proxy):
    with forward_wire() as wire, forward_wire() as neighbour:
        pair = neighbour.connect()
        assert_works(*wire.connect())
        wire.proxy.process.kill()
        wire.proxy.process.wait()
        start_proxy(*wire.arguments)
        assert_works(*wire.connect())
        assert_works(*pair)
        wire.reset_all()


def test_reload(start_proxy, tmp_path):
    file = tmp_path / "warpproxy.toml"

    def reload(text, answer):
        seen = proxy.log.count(answer)
        file.write_text(text)
        proxy.process.send_signal(signal.SIGHUP)
        wait_until(lambda: proxy.log.count(answer) > seen, what=answer)

    def forwards(*pairs):
        return f"forward = {[f'127.0.0.1:{port}={host}:{to}' for port, host, to in pairs]}\n"

    with direct_wire() as one, direct_wire() as two:
        first, second, to_one, to_two = free_port(), free_port(), one.address[1], two.address[1]
        file.write_text(forwards((first, "127.0.0.1", to_one)))
        proxy = start_proxy("--config", file)
        one.address = two.address = ("127.0.0.1", first)
        old_flow = one.connect()

        reload("forward = [", "is not valid TOML")
        reload(forwards((first, "127.0.0.1", to_two)) + "congestion = 'cubic'", "send SIGUSR2")
        busy = [(second, "127.0.0.1", to_two), (first, "127.0.0.1", to_two), (to_one, "a", 1)]
        reload(forwards(*busy) + "relay.max_flows = 1", "cannot listen on")
        assert is_refused(("127.0.0.1", second))
        assert_works(*one.connect())

        reload(forwards((first, "localhost", to_two)), "config reloaded")
        assert_works(*two.connect())
        reload(forwards((second, "127.0.0.1", to_two)), "config reloaded")
        assert is_refused(("127.0.0.1", first))
        two.address = ("127.0.0.1", second)
        assert_works(*two.connect())
        assert_works(*old_flow)


def test_ipv6_on_either_leg(start_proxy):
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as listener:
        port, target = free_port(), f"[::1]:{listener.getsockname()[1]}"
        proxy = start_proxy(
            *("--forward", f"[::]:{port}={target}", "--forward", f"0.0.0.0:{port}={target}")
        )
        for host, shown in (("::1", "[::1]"), ("127.0.0.1", "127.0.0.1")):
            wire = Wire(listener, (host, port), proxy=proxy)
            client, server = wire.connect()
            assert_works(client, server)
            flow = wire.flows()[-1]
            assert flow["client"] == f"{shown}:{client.getsockname()[1]}"
            assert (flow["server"], flow["bytes_to_server"]) == (target, 4)
            wire.reset_all()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--frward a", 2, "--forward"),
        ("", 1, "give --forward"),
        ("--forward 8080", 1, "--forward: '8080' is not LISTEN_HOST:PORT=TARGET_HOST:PORT"),
        ("--config /nowhere.toml", 1, "cannot read the config /nowhere.toml"),
        ("--forward 127.0.0.1:{busy}=a:1", 1, "stop what uses the port"),
        ("--forward 192.0.2.1:80=a:1", 1, "use an address of this machine"),
        ("--forward 0.0.0.0:7=localhost:8 --forward 127.0.0.1:8=127.0.0.1:7", 1, "leads back"),
        ("--forward 127.0.0.1:7=a:1 --take-over 1", 1, "no warpproxy with that process id"),
    ],
)
def test_a_mistake_gives_one_line(arguments, status, words):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        arguments = arguments.format(busy=busy.getsockname()[1]).split()
        done = run_script("warpproxy", "run", "--admin", "127.0.0.1:0", *arguments)
    assert done.returncode == status
    (line,) = done.stderr.splitlines()
    assert words in line


def test_a_forward_to_the_machines_own_address_is_a_loop(new_namespace):
    namespace = new_namespace()
    namespace.ip("address add 10.9.0.1/32 dev lo")
    with namespace.entered():
        done = run_script("warpproxy", "run", "--forward", "0.0.0.0:80=10.9.0.1:80")
    assert "leads back to this proxy" in done.stderr


def test_a_missing_privilege_gives_one_line(own_namespace):
    require_programs("setpriv")
    command = ["setpriv", "--bounding-set=-all", installed_script("warpproxy"), "run"]
    done = subprocess.run(
        [*command, "--forward", "127.0.0.1:80=a:1"], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "CAP_NET_BIND_SERVICE" in line


def test_iperf3(start_proxy, own_namespace):
    require_programs("iperf3")
    port, server_port = free_port(), free_port()
    server = subprocess.Popen(
        ["iperf3", "-s", "-1", "-p", str(server_port), "--forceflush"], stdout=subprocess.PIPE
    )
    with server:
        try:
            start_proxy("--forward", f"127.0.0.1:{port}=127.0.0.1:{server_port}")
            server.stdout.readline()
            report = own_namespace.run(f"iperf3 -c 127.0.0.1 -p {port} -R -P 2 -n 50M --json")
        finally:
            server.kill()
    assert json.loads(report)["end"]["sum_received"]["bytes"] >= 40 << 20


@pytest.mark.slow
def test_curl_fetches_a_gigabyte_intact(start_proxy):
    require_programs("curl")
    # Not a power of two, so that a lost or repeated buffer shifts what follows.
    block, blocks = payload(1_000_003), 1000
    sent = hashlib.sha256()

    class Download(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            for _ in range(blocks):
                sent.update(block)
                self.wfile.write(block)

    with http.server.HTTPServer(("127.0.0.1", 0), Download) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        port = free_port()
        proxy = start_proxy("--forward", f"127.0.0.1:{port}=127.0.0.1:{server.server_port}")
        # curl hangs at start with the preloaded ASan of `make sanitize`.
        command = ["env", "-u", "LD_PRELOAD", "curl", "-sS", "--max-time", "150", "--noproxy", "*"]
        command.append(f"http://127.0.0.1:{port}/")
        with subprocess.Popen(command, stdout=subprocess.PIPE) as curl:
            received = hashlib.file_digest(curl.stdout, "sha256")
    assert curl.returncode == 0
    assert received.hexdigest() == sent.hexdigest()
    assert proxy.get_json("/api/v1/status")["bytes_to_client"] > len(block) * blocks


@pytest.mark.slow
def test_the_reload_command_waits_and_fails_with_the_cause(start_proxy, tmp_path):
    file = tmp_path / "warpproxy.toml"
    first, second = (f"forward = ['127.0.0.1:{free_port()}=127.0.0.1:1']\n" for _ in range(2))
    file.write_text(first)
    proxy = start_proxy("--config", file)
    pid = proxy.process.pid

    file.write_text(first + "congestion = 'cubic'")
    refused = run_script("warpproxy", "reload", "--pid", pid)
    assert (refused.returncode, "congestion can change only" in refused.stderr) == (1, True)
    assert "warpproxy_reload_failed 1" in proxy.get("/metrics")[1]

    file.write_text(second)
    assert run_script("warpproxy", "reload").stdout == f"process {pid} has reloaded its config\n"
    assert "warpproxy_reload_failed 0" in proxy.get("/metrics")[1]

    start_proxy("--forward", f"127.0.0.1:{free_port()}=127.0.0.1:1")
    assert "name one with --pid" in run_script("warpproxy", "reload").stderr
    assert "process 1 is no proxy" in run_script("warpproxy", "reload", "--pid", 1).stderr
    with socket.socket(socket.AF_UNIX) as impostor:
        impostor.bind("\0warpproxy/process/1")
        impostor.listen()
        assert "process 1 is no proxy" in run_script("warpproxy", "reload", "--pid", 1).stderr
