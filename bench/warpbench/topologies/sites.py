"""near_host -- near ==link== far -- far_host. The link's data direction leads to `far`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from warpbench.deployments.cases import Host
from warpbench.deployments.trial import extend
from warpbench.linkspec import LinkSpec
from warpbench.namespaces import Namespace
from warpbench.proxy_process import ProxyProcess
from warpbench.testbed import Testbed


class Sites(ExitStack):
    """Nothing crosses before `link.start()`."""

    def __init__(self, link: LinkSpec, seed: int) -> None:
        super().__init__()
        with ExitStack() as stack:
            self.directory = Path(stack.enter_context(TemporaryDirectory()))
            testbed = stack.enter_context(Testbed(link, seed))
            self.hosts = extend(testbed, stack.enter_context(Namespace()))
            self.link = testbed.link
            self.push(stack.pop_all())

    def gateway(self, host: Host, arguments: Sequence[str]) -> ProxyProcess:
        arguments = ["--gateway", "lan0", "--drain-timeout", "0", *arguments]
        return self.enter_context(ProxyProcess(self.hosts[host], arguments))


def events(proxy: ProxyProcess, service: str) -> dict[str, int]:
    """What one service of a proxy's packet path has counted."""
    prefix = "warpproxy_packets_events_total{"
    rows = (line for line in proxy.get("/metrics", 60)[1].splitlines() if line.startswith(prefix))
    return {
        row.split('"')[1]: int(float(row.split()[-1]))
        for row in rows
        if f'service="{service}"' in row
    }
