"""Follows the host's settings and forward rules, which other software changes at any time."""

import asyncio
import logging
import subprocess
import time

from warpproxy.capture import forward_rules, host_facts
from warpproxy.capture.host_facts import Hindrance, HostFacts
from warpproxy.config.capture import CaptureConfig

log = logging.getLogger(__name__)

#: A host whose rules keep changing spends about this part of a core on their listing.
_LISTING_SHARE = 0.1
_LONGEST_PAUSE_S = 10


class Survey:
    def __init__(self) -> None:
        self.facts = HostFacts()
        self._generation: bytes | None = None
        self._in_rules: list[Hindrance] = []
        self._list_at_s = 0.0

    async def refresh(self, config: CaptureConfig) -> None:
        """Raises OSError if there is no descriptor to spare."""
        if config.gateway is None or config.ignore_forward_rules:
            self._generation, self._in_rules = None, []
        elif time.monotonic() >= self._list_at_s:
            await self._read_rules(config.gateway)
        before, self.facts = self.facts, host_facts.read(config, self._in_rules)
        for hindrance in self.facts.hindrances:
            if hindrance not in before.hindrances:
                log.warning("%s: %s", hindrance, hindrance.fix)
        if before.hindrances and not self.facts.hindrances:
            log.info("nothing on this host keeps connections direct any more")

    async def _read_rules(self, lan: str) -> None:
        generation, began_s = forward_rules.generation(), time.monotonic()
        if generation == self._generation:
            return
        try:
            self._in_rules = await asyncio.to_thread(forward_rules.read, lan)
            self._generation = generation
        except subprocess.SubprocessError:
            fix = "see `nft list ruleset`, or set capture.ignore_forward_rules"
            self._in_rules = [Hindrance("the firewall's rules cannot be read", fix)]
        pause_s = (time.monotonic() - began_s) / _LISTING_SHARE
        self._list_at_s = began_s + min(pause_s, _LONGEST_PAUSE_S)
