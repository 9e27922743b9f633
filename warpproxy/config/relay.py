"""[relay]: the pump's resources and timers."""

from pydantic import Field

from warpproxy.config.section import Section


class RelayConfig(Section):
    """Where a default is None, it is derived from the machine at start."""

    restart_only = ("workers",)

    workers: int | None = Field(default=None, ge=1, le=64)
    max_flows: int | None = Field(default=None, ge=1, le=1 << 20)
    max_buffer_bytes: int | None = Field(default=None, ge=1 << 20, le=1 << 40)
    splice: bool = True
    max_pipes: int | None = Field(default=None, ge=0, le=1 << 16)
    pipe_bytes: int = Field(default=1 << 20, ge=4096, le=16 << 20)
    batch_delay_us: int = Field(default=200, ge=0, le=1000)
    connect_timeout_s: float = Field(default=30, ge=0.1, le=120)
    idle_timeout_s: float = Field(default=0, ge=0, le=30 * 86400)
    reset_timeout_s: float = Field(default=30, ge=0, le=3600)
    keepalive_idle_s: int = Field(default=60, ge=1, le=32767)
    keepalive_interval_s: int = Field(default=10, ge=1, le=32767)
    keepalive_probes: int = Field(default=6, ge=1, le=127)
