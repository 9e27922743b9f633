"""The whole run happens in a private network namespace, so no test can change the machine's."""

from contextlib import ExitStack

import pytest

from support import require, require_root
from warpbench.errors import BenchError
from warpbench.namespaces import Namespace, isolate_process
from warpbench.proxy_process import ProxyProcess

HOST_NETWORK = pytest.StashKey[Namespace]()
ISOLATION_ERROR = pytest.StashKey[str]()


def pytest_configure(config):
    config.stash[HOST_NETWORK] = Namespace.current()
    try:
        isolate_process()
    except BenchError as error:
        config.stash[ISOLATION_ERROR] = str(error)


def pytest_runtest_setup(item):
    error = item.config.stash.get(ISOLATION_ERROR, None)
    if item.path.parent.name != "unit" or "own_namespace" in item.fixturenames:
        require(error is None, error)


@pytest.fixture(scope="session")
def host_network(pytestconfig):
    """The machine's own namespace, for reaching a package index and nothing else."""
    require_root()
    return pytestconfig.stash[HOST_NETWORK]


@pytest.fixture(scope="session")
def own_namespace():
    """The private namespace that the tests run in."""
    with Namespace.current() as namespace:
        yield namespace


@pytest.fixture
def new_namespace(own_namespace):
    """Makes namespaces that last for the test."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Namespace())


@pytest.fixture
def start_proxy(own_namespace, new_namespace):
    """Starts `warpproxy run ARGUMENTS` for the test, whose failure shows the proxy's log."""
    proxies = []

    def start(*arguments, namespace=own_namespace, env=None, admin=True, wait=True):
        proxy = ProxyProcess(namespace, [str(word) for word in arguments], env, admin=admin)
        proxies.append(proxy)
        if wait and admin:
            proxy.wait_ready(30)
        return proxy

    yield start
    for proxy in proxies:
        proxy.close()
        print(proxy.log)
