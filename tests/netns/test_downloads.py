import json
import signal
import socket
import struct
import threading
import time

import pytest

from support import wait_until
from support.capture import run_in
from warpbench.linkspec import LinkSpec
from warpbench.proxy_process import ProxyProcess
from warpbench.testbed import SERVER_ADDRESS, Testbed
from warpbench.workloads.traffic import Route, Traffic

PORT = 5000
CAP = '[[group]]\nname = "video"\nports = [5000]\ndownload_cap = "2 Mbit/s"\n'


class Offers(threading.Thread):
    """The right edge of each window that leaves the site, as the wire shows it."""

    def __init__(self, site):
        super().__init__(daemon=True)
        self.edges, self.windows, self.is_done = [], [], False
        self._socket = site.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        self._socket.bind(("wan0", 3))
        self._socket.settimeout(0.1)
        self.start()

    def run(self):
        first = scale = None
        with self._socket:
            while not self.is_done:
                try:
                    packet = self._socket.recv(100)
                except TimeoutError:
                    continue
                port, acknowledged, flags, window = struct.unpack_from("!22xH4xIxBH", packet)
                if packet[0] != 0x45 or port != PORT or flags & 4:
                    continue
                if flags & 2:
                    scale = packet[-1]
                    continue
                first = first or acknowledged
                self.windows.append(window << scale)
                self.edges.append((acknowledged - first) % 2**32 + self.windows[-1])


@pytest.mark.parametrize(("mode", "timestamps"), [("--gateway=lan0", 0), ("--sidecar", 1)])
@pytest.mark.slow
def test_a_download_is_held_by_a_window_that_never_shrinks(
    own_namespace, tmp_path, mode, timestamps
):
    config = tmp_path / "warpproxy.toml"
    config.write_text("")
    link = LinkSpec.parse({"rate": 10, "rtt": 20, "buf": 500})
    with Testbed(link, data_to_client=True) as bed, Traffic(bed.link, 1) as traffic:
        host = bed.client if mode == "--sidecar" else bed.site
        bed.client.sysctl({"net.ipv4.tcp_timestamps": timestamps})
        with ProxyProcess(host, [mode, "--config", str(config)]) as proxy:
            proxy.wait_ready()
            bed.link.start()
            offers = Offers(bed.site)
            traffic.serve(bed.server, PORT, "cubic")
            received = traffic.download(Route(bed.client, SERVER_ADDRESS, PORT, "cubic"))

            def is_within(least_bytes, most_bytes):
                latest = offers.windows[-50:]
                return latest and least_bytes < min(latest) <= max(latest) < most_bytes

            def goes_on():
                enough = received.total_bytes + 200_000
                wait_until(lambda: received.total_bytes > enough, 20)

            def explained():
                admin = f"127.0.0.1:{proxy.admin_port}"
                return run_in(host, "explain", SERVER_ADDRESS, "--admin", admin).stdout

            # The link itself holds 25 KB, and its buffer 625 KB.
            wait_until(lambda: is_within(20_000, 50_000), 30)
            assert "warpproxy_downlink_downloads 1.0" in proxy.get("/metrics")[1]
            findings = json.loads(run_in(host, "doctor", "--json").stdout)["findings"]
            assert "downlink" in {row["check"] for row in findings}

            config.write_text(CAP)
            proxy.process.send_signal(signal.SIGHUP)
            wait_until(lambda: is_within(2_000, 12_000), 30)
            assert "download_cap holds it back" in explained()

            # This only stops renewing the lease, as a stall would.
            config.write_text("[downlink]\ncontrol = false\n")
            proxy.process.send_signal(signal.SIGHUP)
            wait_until(lambda: is_within(50_000, 1 << 30), 30)
            goes_on()
            offers.is_done = True
            offers.join()
            assert offers.edges == sorted(offers.edges)
            assert proxy.stop() == 0
            goes_on()
        assert traffic.problems == []


@pytest.mark.slow
def test_a_senders_pause_is_no_queue_even_while_we_send_to_it(own_namespace):
    link, burst_bytes, pause_s = LinkSpec.parse({"rate": 100, "rtt": 40}), 100_000, 0.5
    with (
        Testbed(link, data_to_client=True) as bed,
        ProxyProcess(bed.client, ["--sidecar"]) as proxy,
        bed.server.socket() as listener,
        bed.client.socket() as client,
    ):
        proxy.wait_ready()
        bed.link.start()
        listener.bind(("", PORT))
        listener.listen()
        client.connect((SERVER_ADDRESS, PORT))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        queues_s, followed = [], []
        with listener.accept()[0] as server:
            for _ in range(6):
                server.sendall(bytes(burst_bytes))
                assert len(client.recv(burst_bytes, socket.MSG_WAITALL)) == burst_bytes
                queues_s.append(proxy.metric("warpproxy_downlink_queue_seconds"))
                followed.append(proxy.metric("warpproxy_downlink_downloads"))
                # The next burst crosses these, so it never echoes our latest timestamp.
                for _ in range(50):
                    client.send(b"x")
                    time.sleep(pause_s / 50)
        assert "\nwarpproxy_downlink_queue_seconds " in proxy.get("/metrics")[1]
    assert followed[-1] == 1
    assert max(queues_s) < pause_s / 2
