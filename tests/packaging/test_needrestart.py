"""needrestart's own config loads our override."""

import subprocess
from pathlib import Path

import pytest

from support import require, require_programs

CHECKOUT = Path(__file__).parents[2]
STOCK_CONFIG = CHECKOUT / ".tools/root/etc/needrestart/needrestart.conf"
PRINT_OVERRIDES = """
my %overrides = %{$nrconf{override_rc}};
print @overrides{grep { $ARGV[0] =~ $_ } keys %overrides};
"""


@pytest.mark.parametrize(
    ("service", "restarts"),
    [("warpproxy.service", False), ("warpproxy-ecmp.service", True), ("dbus.service", False)],
)
def test_it_exempts_the_proxy_and_keeps_the_stock_exemptions(tmp_path, service, restarts):
    require_programs("perl")
    require(STOCK_CONFIG.exists(), "needs needrestart's files, which make test unpacks")
    (tmp_path / "warpproxy.conf").symlink_to(CHECKOUT / "deploy/debian/needrestart.conf")
    config = STOCK_CONFIG.read_text().replace("/etc/needrestart/conf.d", str(tmp_path))
    overrides = subprocess.check_output(["perl", "-e", config + PRINT_OVERRIDES, service])
    assert overrides == (b"" if restarts else b"0")
