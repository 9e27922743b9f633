"""The top level of the config."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from warpproxy.config.admin import AdminConfig
from warpproxy.config.capture import CaptureConfig
from warpproxy.config.gain import GainConfig
from warpproxy.config.groups import DownlinkConfig, GroupConfig, UplinkConfig, check_groups
from warpproxy.config.packets import PacketsConfig
from warpproxy.config.paths import PathConfig, Timestamps
from warpproxy.config.relay import RelayConfig
from warpproxy.config.section import Section
from warpproxy.config.values import AnyCase, ForwardValue

FORMAT_VERSION = 1
MAX_FORWARDS = 1024
MAX_PATHS = 4096
MAX_GROUPS = 256


class Config(Section):
    """Every setting of a running proxy."""

    restart_only = ("congestion", "observe_only", "state_dir")

    #: The file's format.
    version: int = FORMAT_VERSION
    #: A failed dial resets the client.
    #:
    #: `0.0.0.0` listens on IPv4 and `[::]` on IPv6 alone. A target that is a name is looked up at
    #: most once a second, and takes more CPU for each connection. A loop is refused.
    forward: tuple[ForwardValue, ...] = Field(default=(), max_length=MAX_FORWARDS)
    congestion: Annotated[Literal["auto", "warp", "bbr", "cubic"], AnyCase] = "auto"
    observe_only: bool = False
    timestamps: Timestamps = "auto"
    drain_timeout_s: float = Field(default=30, ge=0, le=86400)
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    log_format: Annotated[Literal["text", "json"], AnyCase] = "text"
    #: Default: systemd's `StateDirectory=`, or else memory.
    state_dir: Path | None = None
    path: tuple[PathConfig, ...] = Field(default=(), max_length=MAX_PATHS)
    group: tuple[GroupConfig, ...] = Field(default=(), max_length=MAX_GROUPS)
    uplink: UplinkConfig = UplinkConfig()
    downlink: DownlinkConfig = DownlinkConfig()
    capture: CaptureConfig = CaptureConfig()
    packets: PacketsConfig = PacketsConfig()
    relay: RelayConfig = RelayConfig()
    admin: AdminConfig = AdminConfig()
    gain: GainConfig = GainConfig()
    _dropped_keys: tuple[str, ...] = ()

    @property
    def migration_note(self) -> str | None:
        """One line on the keys of an earlier release that were left out."""
        if not self._dropped_keys:
            return None
        keys = ", ".join(self._dropped_keys)
        return f"ignoring {keys}: the ends shake hands with each other now, so you may remove that"

    @property
    def has_front_end(self) -> bool:
        """Whether anything would bring the proxy a connection."""
        return bool(self.forward) or self.capture.is_on

    @property
    def is_passive(self) -> bool:
        """Whether a gateway or a sidecar only watches."""
        return self.observe_only and self.capture.is_on

    @model_validator(mode="after")
    def _require_gateway(self) -> Self:
        if self.packets.needs_gateway and not self.capture.gateway:
            raise ValueError("--transit and --pair work on what a gateway routes: add --gateway")
        return self

    @model_validator(mode="after")
    def _refuse_repeats(self) -> Self:
        for what, values in (
            ("forward listens on", Counter(str(forward.listen) for forward in self.forward)),
            ("[[path]] names", Counter(str(path.network) for path in self.path)),
        ):
            for value, count in values.items():
                if count > 1:
                    raise ValueError(f"more than one {what} {value}: keep one")
        return self

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        check_groups(self.group, self.uplink)
        for name in (group.name for group in self.group if group.has_download_terms):
            terms = f"the terms for downloads in group {name!r} need"
            if not self.downlink.control:
                raise ValueError(f"{terms} downlink.control: turn that on, or remove them")
            if self.has_front_end and not self.capture.is_on:
                raise ValueError(f"{terms} --gateway or --sidecar: add one, or remove them")
        if self.has_front_end and not self.capture.gateway:
            why = "needs --gateway, since only a gateway sends from its LAN hosts' addresses"
            if self.uplink.fairness == "host":
                raise ValueError(f'uplink.fairness = "host" {why}')
            if by_lan := [group.name for group in self.group if group.lan]:
                raise ValueError(f"lan in group {by_lan[0]!r} {why}: match by far or ports")
        return self

    @model_validator(mode="after")
    def _refuse_holdout_without_capture(self) -> Self:
        if self.gain.holdout and self.forward and not self.capture.is_on:
            raise ValueError(
                "--holdout needs --gateway or --sidecar: a forwarded connection has no direct way"
            )
        return self
