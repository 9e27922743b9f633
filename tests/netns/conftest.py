from contextlib import ExitStack

import pytest

from support import require_programs
from support.capture import Network, forget_outcomes
from warpbench.namespaces import Namespace
from warpbench.proxy_process import ProxyProcess


@pytest.fixture
def network(new_namespace, start_proxy):
    require_programs("nft")
    with Network(new_namespace, start_proxy) as made:
        yield made


@pytest.fixture(scope="module")
def _deployed(own_namespace):
    """By place: a network, and a proxy with the default settings."""
    made = {}
    with ExitStack() as stack:

        def start_proxy(*arguments, namespace, **_):
            return stack.enter_context(ProxyProcess(namespace, arguments))

        def deployed(place):
            if place not in made:
                network = Network(lambda: stack.enter_context(Namespace()), start_proxy)
                made[place] = network, network.start(place)
            return made[place]

        yield deployed


@pytest.fixture
def shared(_deployed, place):
    """A network and its proxy, kept for a module's tests that leave both as they were."""
    require_programs("nft")
    network, proxy = _deployed(place)
    forget_outcomes(proxy)
    with network:
        yield network, proxy
    for host in (network.client, network.site, network.server):
        host.run("nft flush ruleset")
    print(proxy.log)
