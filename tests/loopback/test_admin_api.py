import json
import socket
import threading
from contextlib import ExitStack
from dataclasses import fields

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import run_script, wait_until
from support.admin import (
    CONGESTED,
    JITTERY,
    TOKEN,
    StagedAdmin,
    make_bottleneck,
    make_coverage,
    make_path,
    make_transfers,
)
from warpproxy.admin import link
from warpproxy.admin.server import MAX_CONNECTIONS
from warpproxy.config import Address, Config
from warpproxy.congestion import Verdict
from warpproxy.relay import FlowStatus, Mode
from warpproxy.runtime import Phase


@pytest.fixture
def admin():
    with StagedAdmin() as staged:
        yield staged


def walk(admin, kind, cursor):
    items, position = [], 0
    while position is not None:
        page = admin.get_json(f"/api/v1/{kind}?limit=100&{cursor}={position}")
        assert len(page[kind]) <= 100
        items += page[kind]
        position = page[f"next_{cursor}"]
    assert page["total"] == len(items)
    return items


def test_paths_come_in_pages_worst_first(admin):
    admin.paths = [make_path(n) for n in range(250)]
    admin.paths += [make_path(250, **JITTERY), make_path(251, **CONGESTED)]
    paths = walk(admin, "paths", "offset")
    assert [path["id"] for path in paths] == [251, 250, *range(250)]
    assert [path["id"] for path in paths if path["straggler"]] == [251]
    [found] = admin.get_json("/api/v1/paths?peer=::ffff:10.0.1.0")["paths"]
    assert (found["verdict"], found["jitter_us"]) == ("jitter", 11_000)


def test_flows_come_in_pages(admin):
    ends = {"mode": Mode.FORWARD, "client": Address("::1", 5), "server": Address("10.0.0.1", 80)}
    zeros = {field.name: 0 for field in fields(FlowStatus)}
    admin.flows = [FlowStatus(**zeros | ends | {"id": 3 * n}) for n in range(1, 201)]
    flows = walk(admin, "flows", "after")
    assert [flow["id"] for flow in flows] == [flow.id for flow in admin.flows]
    assert (flows[0]["client"], flows[0]["mode"]) == ("[::1]:5", "forward")


def test_bad_requests_get_a_reason(admin):
    for route, expected, words in [
        ("/api/v1/flows?limit=1001", 400, "from 1 to 1000"),
        ("/api/v1/flows?after=" + "9" * 5000, 400, "whole number"),
        ("/api/v1/paths?offset=-1", 400, "whole number"),
        ("/api/v1/paths?peer=nobody", 400, "IP address"),
        ("/api/v1/paths?ids=1,,2", 400, "with commas"),
        ("/api/v1/gain?days=31", 400, "from 1 to 30"),
        ("/api/v1/timeline?since_s=604801", 400, "from 1 to 604800"),
        ("/api/v1/ours?addresses=::1,x", 400, "IP addresses"),
        ("/api/v1/paths/7/history", 404, "no path 7"),
        ("/api/v1/nothing", 404, "Not Found"),
    ]:
        status, body = admin.request(route)
        assert (status, words in json.loads(body)["error"]) == (expected, True), route


def test_a_malformed_request_leaves_no_traceback(admin, caplog):
    with socket.create_connection(("127.0.0.1", admin.port)) as client:
        client.sendall(b"GET / HTTP/1.1\r\nContent-Length: x\r\n\r\n")
        assert b" 400 " in client.recv(1000)
    assert "Traceback" not in caplog.text


def test_probes_follow_the_proxy(admin, monkeypatch):
    assert admin.request("/readyz") == (200, "ok\n")
    admin.runtime.phase = Phase.DRAINING
    assert admin.request("/readyz") == (503, "draining\n")
    assert admin.request("/healthz") == (200, "ok\n")

    monkeypatch.setattr(link, "HUNG_AFTER_S", 0.1)
    release = threading.Event()
    admin.loop.call_soon_threadsafe(release.wait, 30)
    assert admin.request("/healthz") == (503, f"{link.HUNG}\n")
    release.set()


def test_it_answers_while_draining_and_after_a_failed_handover(admin):
    admin.call(admin.server.drain())
    assert admin.request("/healthz")[0] == 200
    admin.runtime.shared_with_peer = True
    admin.call(admin.server.drain())
    with socket.create_connection(("127.0.0.1", admin.port), timeout=0.2) as client:
        client.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        with pytest.raises(TimeoutError):
            client.recv(100)
        admin.call(admin.server.resume())
        client.settimeout(10)
        assert b" 200 " in client.recv(100)


def test_idle_clients_cannot_lock_out_a_probe(admin):
    idle = []
    for _ in range(MAX_CONNECTIONS + 8):
        idle.append(socket.create_connection(("127.0.0.1", admin.port), timeout=10))
        assert admin.request("/healthz")[0] == 200
    assert idle[0].recv(1) == b""
    for client in idle:
        client.close()


def test_off_loopback_everything_but_the_probes_needs_the_token():
    with StagedAdmin(listen="0.0.0.0:0", token=TOKEN) as admin:
        for route in ("/", "/static/chart.js", "/metrics", "/api/v1/flows", "/api/v1/paths"):
            assert admin.request(route)[0] == 401
            assert admin.request(route, Authorization=f"Bearer {TOKEN}")[0] == 200
            assert admin.request(route, Authorization=f"Bearer {TOKEN}", Host="x.test")[0] == 403
        assert admin.request("/healthz")[0] == admin.request("/readyz")[0] == 200

        refused = run_script("warpproxy", "explain", "--admin", admin.address)
        assert (refused.returncode, "--admin-token-file" in refused.stderr) == (1, True)
        environment = {"WARPPROXY_ADMIN": admin.address, "WARPPROXY_ADMIN_TOKEN": TOKEN}
        assert "No paths yet" in run_script("warpproxy", "explain", env=environment).stdout


def test_an_action_runs_on_the_proxys_loop_with_the_current_token(admin):
    threads = []

    async def act():
        threads.append(threading.current_thread().name)
        return {"done": True}

    admin.runtime.admin_actions["act"] = act
    bearer = {"Authorization": f"Bearer {TOKEN}"}
    assert admin.request("/api/v1/act", "POST", **bearer)[0] == 403
    admin.call(admin.server.reload(Config.model_validate({"admin": {"token": TOKEN}})))
    assert admin.request("/api/v1/act", "POST")[0] == 401
    assert admin.request("/api/v1/act")[0] == 405
    assert not threads
    assert admin.request("/api/v1/act", "POST", **bearer) == (200, '{"done": true}')
    assert not threads[0].startswith("admin")


def scrape(admin):
    families = text_string_to_metric_families(admin.request("/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_metrics_are_bounded_in_base_units_and_never_fall(admin):
    admin.paths = [make_path(n, retransmitted_packets=1) for n in range(3000)]
    admin.paths.append(make_path(3000, **CONGESTED))
    values = scrape(admin)
    assert sum(key[0] == "warpproxy_path_rtt_seconds" for key in values) == 64
    assert values["warpproxy_paths", "clear"] == 3000
    assert values["warpproxy_path_queue_seconds", "0", "10.0.12.0"] == pytest.approx(0.035)
    assert values["warpproxy_path_delivery_bytes_per_second", "0", "10.0.12.0"] == 90e6 / 8
    assert values["warpproxy_path_straggler", "0", "10.0.12.0"] == 1
    assert values["warpproxy_interface_bytes_total", "lo", "receive"] > 0

    admin.paths = [make_path(1, retransmitted_packets=6)]
    wait_until(lambda: scrape(admin)["warpproxy_paths", "clear"] == 1)
    assert scrape(admin)["warpproxy_retransmitted_packets_total",] == 3005


def test_explain_and_top(admin):
    admin.paths = [make_path(1, peer="127.0.0.1"), make_path(2, **JITTERY, loss_ratio=0.005)]

    def run(*arguments):
        return run_script("warpproxy", *arguments, "--admin", admin.address)

    assert run("explain").stdout == (
        "10.0.0.2 (the straggler): Jitter, not congestion: the RTT varies by 11 ms above a floor "
        "of 40 ms, with 0.5% loss (confidence 90%). warpproxy rides it out, and delivers 90 Mbit/s."
        "\nIt is not known whether the uplink is full. No bottleneck has been found yet.\n"
    )
    [own] = json.loads(run("explain", "localhost", "--json").stdout)["paths"]
    assert (own["id"], own["local"]) == (1, True)
    unknown = run("explain", "10.9.9.9")
    assert (unknown.returncode, "no path to 10.9.9.9" in unknown.stderr) == (1, True)
    rows = [line.split()[:2] for line in run("top").stdout.splitlines()[-2:]]
    assert rows == [["10.0.0.2", "jitter"], ["127.0.0.1", "healthy"]]
    assert json.loads(run("top", "--json").stdout)["status"]["straggler"]["peer"] == "10.0.0.2"


def test_bottlenecks_are_listed_explained_and_bounded(admin):
    shared = [make_path(n, **CONGESTED, bottleneck_id=900) for n in range(150)]
    apart = [make_path(n, bottleneck_id=n) for n in range(150, 400)]
    queued = {"verdict": Verdict.CONGESTION, "queue_us": 35_000, "is_full": True}
    admin.paths = shared + apart
    admin.bottlenecks = [make_bottleneck(path.id, [path]) for path in apart]
    admin.bottlenecks.append(make_bottleneck(900, shared, **queued, state="new", reason="why"))

    first, *others = walk(admin, "bottlenecks", "offset")
    assert (first["id"], first["paths"], len(first["path_ids"]), len(others)) == (
        900,
        150,
        100,
        250,
    )
    assert admin.get_json("/api/v1/paths?bottleneck=900")["total"] == 150
    values = scrape(admin)
    assert sum(key[0] == "warpproxy_bottleneck_full" for key in values) == 16
    assert values["warpproxy_bottleneck_queue_seconds", "0"] == pytest.approx(0.035)
    assert (values["warpproxy_uplink_full",], values["warpproxy_bottlenecks", "new"]) == (1, 1)
    for command in ("explain", "top"):
        words = " ".join(run_script("warpproxy", command, "--admin", admin.address).stdout.split())
        assert "The uplink is full (bottleneck 900). It carries 14 Gbit/s on 150 paths" in words
        assert "other traffic" not in words.lower()


def test_the_gain_in_every_form(admin, tmp_path):
    def run(*arguments):
        return run_script("warpproxy", "gain", *arguments, "--admin", admin.address)

    gain = admin.get_json("/api/v1/gain")
    assert (gain["ratio"], gain["low"], gain["high"]) == (None, None, None)
    assert "--holdout 10" in gain["notes"][0]
    assert not any(key[0] == "warpproxy_gain_ratio" for key in scrape(admin))

    admin.measure(make_transfers(3) + make_transfers(0.5, peer="2001:db8::1"))
    admin.measure(make_transfers(3, 6, peer="198.51.100.1", is_contended=True))
    wait_until(lambda: admin.get_json("/api/v1/gain")["ratio"])
    gain = json.loads(run("--json", "--peer", "192.0.2.7").stdout)
    assert gain["low"] < 3 < gain["high"]
    assert scrape(admin)["warpproxy_gain_samples", "upload", "direct"] == 43
    assert scrape(admin)["warpproxy_gain_added_delay_seconds", "low", "all"] > 0.009
    words = run().stdout
    rows = {line.split()[0]: line.split()[1] for line in words.splitlines() if line.strip()}
    assert (rows["192.0.2.0/24"], rows["2001:db8::/48"]) == ("faster", "slower")
    assert "too few samples*" in next(line for line in words.splitlines() if "198.51" in line)

    admin.paths = [make_path(1, peer="<b>", delivered_bytes=5_000_000)]
    wait_until(lambda: admin.get_json("/api/v1/peers")["peers"])
    assert run("--html", tmp_path / "gain.html").returncode == 0
    page = (tmp_path / "gain.html").read_text()
    assert "<td>2001:db8::/48</td><td>slower</td>" in page
    assert "<td>&lt;b&gt;</td><td>5.0 MB</td>" in page
    refused = run("--html", tmp_path / "nowhere" / "gain.html")
    assert (refused.returncode, "cannot write" in refused.stderr) == (1, True)


def test_a_peer_is_still_explained_after_its_path_has_expired(admin):
    admin.paths = [make_path(1, **JITTERY, delivered_bytes=5_000_000)]
    wait_until(lambda: admin.get_json("/api/v1/peers")["peers"])
    admin.paths = []
    words = run_script("warpproxy", "explain", "10.0.0.1", "--admin", admin.address).stdout
    assert "it got 5.0 MB, at a mean RTT of 40 ms" in words


def test_a_command_without_a_proxy_says_so_in_one_line():
    result = run_script("warpproxy", "top", "--admin", "127.0.0.1:1")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "no answer from a proxy at 127.0.0.1:1" in result.stderr


def test_status_is_one_screen(admin):
    def run(*arguments):
        return run_script("warpproxy", "status", *arguments, "--admin", admin.address).stdout

    assert json.loads(run("--json"))["coverage"] is None
    admin.runtime.admin_views["coverage"] = make_coverage
    admin.runtime.reload_problem = "a typo\x1b[2J"
    admin.paths = [make_path(1), make_path(2, **JITTERY)]
    screen = run()
    assert len(screen.splitlines()) < 24
    assert "\x1b" not in screen
    for words in (
        "Ready Yes.",
        "The last reload was refused: a typo",
        "Coverage 6.0% of connections are carried (6 of 100); direct: no room 90%, bypassed 4.0%.",
        "25% of bytes are carried (1.0 MB of 4.0 MB)",
        "Gain Nothing is being measured",
        "Trouble 10.0.0.2 is much worse off than the other peers. Jitter",
    ):
        assert words in " ".join(screen.split())


def test_a_report_is_one_file_with_no_token(tmp_path):
    file = tmp_path / "report.json"
    with StagedAdmin(token=TOKEN) as admin:
        admin.paths = [make_path(1, **JITTERY)]
        arguments = "report", "-o", file, "--admin", admin.address
        done = run_script("warpproxy", *arguments, env={"WARPPROXY_ADMIN_TOKEN": TOKEN})
        assert done.returncode == 0, done.stderr
        assert "exists" in run_script("warpproxy", *arguments).stderr
    assert TOKEN not in file.read_text()
    report = json.loads(file.read_text())
    assert (report["version"], report["paths"]["paths"][0]["diagnosis"]) == (1, "jitter")
    assert report["config"]["admin"]["listen"] == "127.0.0.1:0"
    assert "warpproxy_ready 1.0" in report["metrics"]


def test_several_proxies_give_one_answer(tmp_path):
    with ExitStack() as stack:
        ring = [stack.enter_context(StagedAdmin()) for _ in range(4)]
        for rank, admin in enumerate(ring):
            admin.surveyor.is_ours = f"10.0.0.{rank}".__eq__
            admin.paths = [make_path((rank + 1) % 4, **(CONGESTED if rank in (1, 2) else {}))]
        file = tmp_path / "proxies"
        file.write_text(f"# the job\n{ring[2].address}\r\n\n{ring[3].address}\n127.0.0.1:1\n")
        flags = [f"--admin={ring[0].address}", f"--admin={ring[1].address}", f"--admin-file={file}"]
        first, *paths, last = run_script("warpproxy", "explain", *flags).stdout.splitlines()
        assert "for one proxy" in run_script("warpproxy", "explain", "--since=1h", *flags).stderr
    assert first.startswith("10.0.0.2 is at fault: congestion on 2 of 4 busy paths")
    assert [line[:21] for line in paths] == ["10.0.0.1 to 10.0.0.2:", "10.0.0.2 to 10.0.0.3:"]
    assert last.startswith("Left out: no answer from a proxy at 127.0.0.1:1")
    assert "none of the 5 proxies" in run_script("warpproxy", "explain", *flags).stderr
    assert "up to 7d" in run_script("warpproxy", "explain", "--since=8d").stderr
