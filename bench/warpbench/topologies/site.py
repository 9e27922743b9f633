"""The topology `site`: client -- site ==link== server, with the contender at the site."""

from warpbench.contenders import kcptun
from warpbench.links import Branches
from warpbench.namespaces import Namespace
from warpbench.testbed import SERVER_ADDRESS, SITE_ADDRESS, Testbed, peer_address
from warpbench.topologies.network import Network
from warpbench.workloads.plan import BEHIND_PROXY, DIRECT_PORTS, FIRST_PORT, plan_of


class OneSite(Network):
    def build(self) -> None:
        trial, scenario = self.trial, self.scenario
        plan = plan_of(scenario, trial.seed)
        routes = {port: (flow.link, flow.lane) for port, flow in plan.by_port.items()}
        testbed = Testbed(
            scenario.link,
            trial.seed,
            kind=trial.link_kind,
            branches=Branches(plan.links[1:], plan.other_lanes, plan.far_links, routes),
            warmup_s=scenario.warmup_s,
            mtu_bytes=scenario.mtu,
            stock_buffers=scenario.stock_buffers,
            data_to_client=bool(scenario.download),
            near=scenario.near,
        )
        self.resources.enter_context(testbed)
        self.client, self.server, self.links = testbed.client, testbed.server, [testbed.link]
        self.server.sysctl(dict(setting.split("=", 1) for setting in scenario.far_sysctl))
        has_one_proxy = scenario.senders == 1 and not scenario.both_ends
        has_gateway = scenario.download or (trial.prefers_gateway and has_one_proxy)
        for sender in range(scenario.senders):
            forwards = [
                f"--forward={SITE_ADDRESS}:{port}={peer_address(flow.peer)}:{port}"
                for port, flow in plan.by_port.items()
                if flow.sender == sender
            ]
            gateway = ["--gateway", "lan0", "--bypass", DIRECT_PORTS]
            self.add_proxy(testbed.site, *(gateway if has_gateway else forwards))
        if scenario.both_ends:
            forwards = [
                f"--forward={peer_address(flow.peer)}:{port}=127.0.0.1:{port + BEHIND_PROXY}"
                for port, flow in enumerate(plan.flows, FIRST_PORT)
            ]
            self.add_proxy(self.server, *forwards)
        if is_tunnelled := trial.contender.name == "kcptun":
            kcptun.start(testbed, scenario, FIRST_PORT)
        if is_tunnelled or (self.proxies and not has_gateway):
            self.entry = SITE_ADDRESS
        uploader = testbed.site if self.proxies else self.client
        self.sender = self.server if scenario.download else uploader
        has_others = scenario.rival or scenario.against
        self._other_client = testbed.add_client() if has_others else self.client

    def rivals_route(self) -> tuple[Namespace, str]:
        return self._other_client, SERVER_ADDRESS
