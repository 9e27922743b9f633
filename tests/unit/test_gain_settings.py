import pytest

from warpproxy.config import ConfigSources
from warpproxy.errors import WarpproxyError


@pytest.mark.parametrize(("text", "percent"), [("50", 50), (" 0.25 %", 0.25), ("100%", 100)])
def test_a_holdout_is_a_percentage(text, percent):
    sources = ConfigSources(environment={"WARPPROXY_HOLDOUT": text}, flags={"--sidecar": True})
    assert sources.load().gain.holdout == percent


@pytest.mark.parametrize("value", ["101", "-1", "nan", "half", "0.001", True])
def test_anything_else_is_refused(value):
    with pytest.raises(WarpproxyError, match=r"--holdout: .* not a percentage|takes a number"):
        ConfigSources(flags={"--holdout": value}).load()


def test_settings_that_could_do_nothing_are_refused():
    with pytest.raises(WarpproxyError, match="needs --gateway or --sidecar"):
        ConfigSources(flags={"--holdout": "5", "--forward": ["127.0.0.1:1=127.0.0.1:2"]}).load()
    with pytest.raises(WarpproxyError, match="set holdout"):
        ConfigSources(environment={"WARPPROXY_GAIN_BYPASS_SLOWER": "true"}).load()
