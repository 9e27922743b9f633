import pytest

from support import require_programs
from support.capture import Network


@pytest.fixture
def network(new_namespace, start_proxy):
    require_programs("nft")
    with Network(new_namespace, start_proxy) as made:
        yield made
