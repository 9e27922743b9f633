"""From one gateway's measured costs, the fleet that a load needs."""

import math

from warpbench.contenders import JUDGED
from warpbench.report.summary import Summary
from warpbench.results import Results, median_figure

SIZING_ROWS = _IDLE, _CONNECTIONS, _BULK = (
    "idle-captured",
    "connections-captured",
    "bulk-64-captured",
)
#: No resource is planned beyond this share.
UTILISATION = 0.5
FLOW_LIFETIME_S = 100
#: Data in flight for a 100 ms round trip, held twice over, and up to 200 ms that waits to be sent.
BUFFERED_S = 0.4
#: What the unit's LimitNOFILE holds, with `relay.max_flows` set to it.
GATEWAY_FLOWS = 130_000
GATEWAY_GBPS = 25
GATEWAY_BASE_BYTES = 1e9
#: Gbit/s and open flows.
LOADS = ((1, 10_000), (10, 100_000), (40, 400_000), (100, 1_000_000))


def sizing_table(results: Results) -> Summary:
    def cost(row: str, *figures: str, contender: str = JUDGED) -> float:
        return sum(median_figure(results.runs_of(row)[contender], key) or 0 for key in figures)

    flow_bytes = cost(_IDLE, "bytes_per_flow", "kernel_bytes_per_flow")
    flow_bytes -= cost(_IDLE, "kernel_bytes_per_flow", contender="cubic")
    cores_per_gbps = cost(_BULK, "cpu_s_per_gb", "hosts_cpu_s_per_gb") / 8
    headings = [
        "Gbit/s",
        "open flows",
        "new a second",
        "gateways, one spare",
        "cores each",
        "GB each",
    ]
    table = Summary("Computed, not run", headings, text_columns=0)
    for gbps, flows in LOADS:
        per_s = flows // FLOW_LIFETIME_S
        joining = per_s * cost(_CONNECTIONS, "joining_cpu_us") / 1e6  # on one thread
        working = math.ceil(max(gbps / GATEWAY_GBPS, flows / GATEWAY_FLOWS, joining) / UTILISATION)
        cores = gbps * cores_per_gbps + per_s * cost(_CONNECTIONS, "connection_cpu_us") / 1e6
        memory_bytes = flows * flow_bytes + gbps * 1e9 / 8 * BUFFERED_S
        cores_each = math.ceil(cores / UTILISATION / working) + 1  # the controller has a thread
        gb_each = math.ceil((memory_bytes / UTILISATION / working + GATEWAY_BASE_BYTES) / 1e9)
        cells = gbps, flows, per_s, working + 1, cores_each, gb_each
        table.rows.append(([f"{each:,}" for each in cells], "plain"))
    return table
