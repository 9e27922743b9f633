import resource
import socket
import statistics
import threading
import time
from contextlib import ExitStack

import pytest

from support import free_port, require

pytestmark = pytest.mark.slow

FLOWS = 9000


def test_scraping_9000_flows_does_not_stall_the_relay(start_proxy):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    require(most_files >= 2 * FLOWS + 1500, "needs `ulimit -Hn` of 19500")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(30)
        front = ("127.0.0.1", free_port())
        forward = f"127.0.0.1:{front[1]}=127.0.0.1:{listener.getsockname()[1]}"
        proxy = start_proxy("--forward", forward, "--drain-timeout", 0)
        for _ in range(FLOWS):
            client = stack.enter_context(socket.create_connection(front, timeout=30))
            server = stack.enter_context(listener.accept()[0])

        ids, sizes = set(), []

        def scrape():
            after = 0
            while after is not None:
                sizes.append(len(proxy.get("/metrics", 30)[1]))
                page = proxy.get_json(f"/api/v1/flows?limit=1000&after={after}", 30)
                ids.update(flow["id"] for flow in page["flows"])
                after = page["next_after"]

        scraper = threading.Thread(target=scrape)
        scraper.start()
        delays_s = []
        while scraper.is_alive():
            started_s = time.monotonic()
            client.sendall(b"x")
            assert server.recv(1) == b"x"
            delays_s.append(time.monotonic() - started_s)
            time.sleep(0.001)
        proxy.stop()

    assert len(ids) == FLOWS
    assert max(sizes) < 30_000
    # A relay that waited for the admin server would pass one byte or two for each request.
    assert len(delays_s) > 4 * len(sizes)
    assert statistics.median(delays_s) < 0.01
