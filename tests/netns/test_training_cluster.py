import time

import pytest

from support import wait_until
from warpbench.contenders import CONTENDERS
from warpbench.diagnosis.straggler import explain_job, make_slow_receiver
from warpbench.linkspec import LinkSpec
from warpbench.topologies.cluster import Cluster
from warpbench.workloads.traffic import Route, Traffic

pytestmark = pytest.mark.slow


def test_a_round_trip_between_two_hosts_is_the_links_rtt(own_namespace):
    with Cluster([LinkSpec.parse({"rtt": 200})] * 2, CONTENDERS["cubic"], seed=1) as cluster:
        near, far = cluster.hosts
        with far.namespace.socket() as listener, near.namespace.socket() as client:
            listener.bind((far.address, 80))
            listener.listen()
            client.settimeout(10)
            started_s = time.monotonic()
            client.connect((far.address, 80))
            assert 0.2 <= time.monotonic() - started_s < 0.39
            assert " cubic " in near.namespace.run("ss -ti")


def test_the_slow_receivers_own_sidecar_does_not_cure_it(own_namespace):
    link = LinkSpec.parse({"rate": 50, "rtt": 40})
    with (
        Cluster([link] * 2, CONTENDERS["auto"], seed=1) as cluster,
        Traffic(cluster.links[0], seed=1) as traffic,
    ):
        near, far = cluster.hosts
        make_slow_receiver(far)
        received = traffic.receive(far.namespace, 80)
        traffic.upload(Route(near.namespace, far.address, 80, "cubic"))
        # Past start-up, in which any receiver's window is small.
        wait_until(lambda: received and received[0].total_bytes > 2_000_000, timeout_s=20)
        route = f"/api/v1/paths?peer={far.address}"
        wait_until(
            lambda: cluster.sidecars[0].get_json(route)["paths"][0]["diagnosis"] != "unknown"
        )
        answer = explain_job(cluster)
        assert (answer["hosts"], answer["diagnosis"]) == ([far.address], "slow_receiver")
