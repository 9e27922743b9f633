"""A link made of the kernel's own qdiscs, to check the emulator against.

    near == [near] bridge [out] ======== [back] bridge [far] == far
    data:                  loss, tbf >>                  delay >>
    ACKs:    << delay                    << tbf

The rate limiter is apart from netem, whose `limit` would count the packets in the delay line too.
"""

import threading
import time
from itertools import groupby

from warpbench.errors import BenchError
from warpbench.links import netlink
from warpbench.links.devices import ETHERNET_HEADER_BYTES, bring_up_as_wire
from warpbench.links.link import INTERVAL_S, Bottleneck, End, Link, LinkReport
from warpbench.linkspec import MTU_BYTES, LinkSpec, QueueInterval
from warpbench.namespaces import Namespace, veth_command
from warpbench.scenario import WARMUP_S
from warpbench.stats import quantile

_OPTIONS = {"rate", "rtt", "buf", "loss", "jitter", "reorder"}
_FRAME_BYTES = MTU_BYTES + ETHERNET_HEADER_BYTES
_FRAME_OVERHEAD = (
    _FRAME_BYTES / MTU_BYTES
)  # tbf counts the Ethernet header, and a LinkSpec does not
_BOTTLENECK_HANDLE = 2
_SAMPLE_S = 0.05
_UNLIMITED = "limit 1000000"
# A bridged packet stays charged to its socket, so TCP small queues would keep the buffer nearly
# empty for a sender next to the link. netem orphans a packet only if it delays it.
_ORPHAN = "delay 1us"


def beyond_netem(spec: LinkSpec) -> list[str]:
    """The options of this link that only the emulator has."""
    return sorted(spec.options().keys() - _OPTIONS)


class NetemLink(Link):
    """Its randomness is the kernel's, so it takes no seed. The queue is sampled, not exact."""

    def __init__(self, spec: LinkSpec, near: End, far: End, *, warmup_s: float = WARMUP_S) -> None:
        super().__init__()
        if options := beyond_netem(spec):
            raise BenchError(f"netem cannot do {', '.join(options)}: use --link emulator")
        self._bytes_per_ms = spec.rate_mbps * 125 * _FRAME_OVERHEAD
        self._warmup_s = warmup_s
        self._samples: list[tuple[float, netlink.Qdisc]] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="netem", daemon=True)
        self._middle = self._resources.enter_context(Namespace())
        self._resources.callback(self._halt)
        try:
            self._wire(near, far)
            self._shape(spec)
            for namespace in (near.namespace, self._middle, far.namespace):
                namespace.wait_for_devices()
        except BaseException:
            self.close()
            raise

    def _wire(self, near: End, far: End) -> None:
        bridges = {"near": "left", "out": "left", "back": "right", "far": "right"}
        self._middle.ip(
            veth_command("near", near.namespace, near.device),
            veth_command("far", far.namespace, far.device),
            "link add out type veth peer name back",
            *(f"link add name {bridge} up type bridge" for bridge in ("left", "right")),
            *(f"link set dev {port} master {bridge} up" for port, bridge in bridges.items()),
            # Both ends have one address, so the bridges must flood.
            *(f"link set dev {port} type bridge_slave learning off" for port in bridges),
        )
        for end in (near, far):
            bring_up_as_wire(end)

    def _shape(self, spec: LinkSpec) -> None:
        # A millisecond of tokens makes up for late timers.
        burst_bytes = max(2 * _FRAME_BYTES, self._bytes_per_ms)
        limit_bytes = max(_FRAME_BYTES, spec.buffer_bytes * _FRAME_OVERHEAD)
        tbf = f"tbf rate {self._bytes_per_ms * 8000:.0f} burst {burst_bytes:.0f}"
        tbf += f" limit {limit_bytes:.0f}"
        delay = f"netem {_UNLIMITED} delay {spec.rtt_ms * 500:.0f}us"
        if spec.jitter_ms:
            delay += f" {spec.jitter_ms * 1000:.0f}us distribution normal"
            if not spec.reorder:
                delay += " rate 100gbit"  # with any rate, netem keeps packets in order
        commands = [
            f"out root handle 1: netem {_UNLIMITED} {_ORPHAN} loss {spec.loss_pct:f}%",
            f"out parent 1: handle {_BOTTLENECK_HANDLE}: {tbf}",
            f"far root {delay}",
            f"back root handle 1: netem {_UNLIMITED} {_ORPHAN}",
            f"back parent 1: {tbf}",
            f"near root {delay}",
        ]
        try:
            self._middle.run(
                "tc -batch -", stdin="".join(f"qdisc add dev {line}\n" for line in commands)
            )
        except BenchError as error:
            if "unknown" not in str(error):
                raise
            raise BenchError(
                "this kernel lacks netem or tbf: modprobe sch_netem, or use --link emulator"
            ) from None

    def start(self) -> None:
        self.epoch_s = time.monotonic()
        self._thread.start()

    def stop(self) -> LinkReport:
        self._halt()
        steady = [qdisc for time_s, qdisc in self._samples if time_s >= self._warmup_s]
        steady = steady or [self._samples[-1][1]]
        whole = self._interval(self._warmup_s, steady[0], steady)
        queues_ms = [qdisc.backlog_bytes / self._bytes_per_ms for qdisc in steady]
        series, before = [], self._samples[0][1]
        for index, samples in groupby(self._samples, lambda sample: int(sample[0] / INTERVAL_S)):
            qdiscs = [qdisc for _, qdisc in samples]
            series.append(self._interval(index * INTERVAL_S, before, qdiscs))
            before = qdiscs[-1]
        bottleneck = Bottleneck(
            queue_p50_ms=quantile(queues_ms, 0.5),
            queue_p95_ms=quantile(queues_ms, 0.95),
            drop_pct=100 * whole.dropped / max(whole.arrived, 1),
            series=series,
        )
        return LinkReport(bottlenecks=[bottleneck])

    def _interval(
        self, start_s: float, before: netlink.Qdisc, samples: list[netlink.Qdisc]
    ) -> QueueInterval:
        queues_ms = [qdisc.backlog_bytes / self._bytes_per_ms for qdisc in samples]
        dropped = samples[-1].dropped_packets - before.dropped_packets
        return QueueInterval(
            start_s=start_s,
            arrived=samples[-1].sent_packets - before.sent_packets + dropped,
            dropped=dropped,
            marked=0,
            passed_bytes=int((samples[-1].sent_bytes - before.sent_bytes) / _FRAME_OVERHEAD),
            queue_mean_ms=sum(queues_ms) / len(queues_ms),
            queue_min_ms=min(queues_ms),
            queue_max_ms=max(queues_ms),
        )

    def _sample(self) -> None:
        while True:
            qdisc = netlink.qdiscs(self._middle)[_BOTTLENECK_HANDLE]
            self._samples.append((self.elapsed_s(), qdisc))
            if self._stopping.wait(_SAMPLE_S):
                return

    def _halt(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
