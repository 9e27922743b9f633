"""Whatever names the release names the one in pyproject.toml."""

import tomllib
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
VERSION = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("CHANGELOG.md", "\n## {}\n"),
        ("deploy/cloud-init/gateway.yaml", "warpproxy_{}_"),
        ("deploy/helm/warpproxy/Chart.yaml", "\nversion: {0}\nappVersion: {0}\n"),
        ("deploy/kubernetes/sidecar.yaml", "/warpproxy:{}\n"),
    ],
)
def test_the_version_is_current(file, text):
    assert text.format(VERSION) in (CHECKOUT / file).read_text()
