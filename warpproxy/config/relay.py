"""[relay]: the pump's resources and timers."""

from pydantic import Field

from warpproxy.config.section import Section


class RelayConfig(Section):
    """Where a default is None, it is derived from the machine at start."""

    restart_only = ("workers",)

    workers: int | None = Field(default=None, ge=1, le=64)
    #: Past it, new connections go direct, or with `--forward` are reset. Default: what `ulimit
    #: -n` allows, but capture takes at most 65,536 at a gateway and 32,768 in a sidecar.
    #:
    #: Capture's tables are sized at the start, so only a value that is set then raises its limit.
    max_flows: int | None = Field(default=None, ge=1, le=1 << 20)
    #: Bounds all buffers, beyond 256 KB for each direction of a flow. One flow may take half, and
    #: needs three times its rate times its RTT. Default: 1/16 of memory, or 1/4 of the cgroup's
    #: limit if less.
    #:
    #: Three things can pass the bound for a time: one step of autotuning, bytes that were held when
    #: the limit was lowered, and a default receive buffer (`tcp_rmem`) above 192 KB.
    max_buffer_bytes: int | None = Field(default=None, ge=1 << 20, le=1 << 40)
    #: Move bulk data by `splice()`, which saves CPU.
    splice: bool = True
    #: With no pipe free, data is copied. Default: 1/32 of `ulimit -n`, up to 256.
    max_pipes: int | None = Field(default=None, ge=0, le=1 << 16)
    #: The size of each pipe for `splice()`. Smaller ones take more CPU.
    #:
    #: Without CAP_SYS_RESOURCE, a size over `fs.pipe-max-size` gives 64 KB, and pipes count against
    #: the user's `fs.pipe-user-pages-soft`.
    pipe_bytes: int = Field(default=1 << 20, ge=4096, le=16 << 20)
    #: Above 4 Gbit/s, a worker lets packets gather for this long.
    #:
    #: Its other flows may wait as long. It does not sleep after a small message.
    batch_delay_us: int = Field(default=200, ge=0, le=1000)
    #: How long `--forward` waits for its target to answer.
    #:
    #: For a target that is an address, a value under 1 acts as 1.
    connect_timeout_s: float = Field(default=30, ge=0.1, le=120)
    #: Reset a flow that is idle for this long. 0 means never.
    idle_timeout_s: float = Field(default=0, ge=0, le=30 * 86400)
    #: How long a reset waits behind unread data.
    #:
    #: That is for a receiver that writes but does not read. For a silent one there is no limit.
    reset_timeout_s: float = Field(default=30, ge=0, le=3600)
    #: Idle time before the first TCP keepalive probe. For `--forward` only.
    keepalive_idle_s: int = Field(default=60, ge=1, le=32767)
    #: The time between probes.
    keepalive_interval_s: int = Field(default=10, ge=1, le=32767)
    #: Unanswered probes that end a flow.
    #:
    #: An outage longer than all of them can end an idle flow that would have survived it directly.
    keepalive_probes: int = Field(default=6, ge=1, le=127)
