"""One contender on one scenario with one seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from warpbench.contenders import Contender
from warpbench.results import Figures, Run
from warpbench.scenario import Scenario
from warpbench.testbed import LinkKind

# Warm-ups and set-up that come on top of a workload's duration.
_EXTRA_S = {
    "hosts": 3,
    "staleness": 3,
    "crowd": 8,
    "allreduce": 2,
    "ddp": 2,
    "idle": 3,
    "calls": 14,
}


@dataclass(frozen=True)
class Trial:
    name: str
    scenario: Scenario
    contender: Contender
    seed: int
    link_kind: LinkKind = "emulator"
    proxy_arguments: Sequence[str] = ()
    proxy_environment: Mapping[str, str] = field(default_factory=dict)
    #: Uploads go through a gateway in place of forwarded ports, where the site has one proxy.
    prefers_gateway: bool = False
    is_simulated: bool = False
    forced_verdict: str | None = None

    @property
    def key(self) -> tuple[str, str, int]:
        return self.name, self.contender.name, self.seed

    @property
    def estimate_s(self) -> float:
        scenario = self.scenario
        proxies = scenario.senders + scenario.both_ends + (scenario.topology != "site")
        starts_s = 0.7 + proxies * bool(self.contender.proxy_congestion)
        return scenario.duration_s + starts_s + _EXTRA_S.get(scenario.workload, 0)

    def result(self, figures: Mapping[str, float] | Figures) -> Run:
        return Run(
            scenario=self.name,
            contender=self.contender.name,
            seed=self.seed,
            figures=Figures.model_validate(figures),
        )
