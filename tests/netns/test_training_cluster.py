import time

from warpbench.contenders import CONTENDERS
from warpbench.linkspec import LinkSpec
from warpbench.training.cluster import Cluster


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
