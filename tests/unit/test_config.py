import contextlib
import re
from ipaddress import ip_network
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import run_script
from warpproxy.config import Address, Config, ConfigSources
from warpproxy.config.paths import PathConfig
from warpproxy.config.relay import RelayConfig
from warpproxy.config.sources import variable_keys
from warpproxy.config.values import Forward, parse_network, parse_percentage, parse_rate_bps
from warpproxy.errors import WarpproxyError
from warpproxy.relay import budget, sockaddr

SAMPLE = """\
version = 1
forward = ["0.0.0.0:8080=example.com:80", "[::]:8080=[2001:db8::1]:80"]
congestion = "bbr"  # café

[relay]
max_flows = 100

[[path]]
network = "10.0.0.0/8"
max_rate = "1.5 Gbit/s"
max_loss = "2%"
timestamps = "keep"
"""
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    file = tmp_path_factory.mktemp("config") / "w.toml"

    def load(content=SAMPLE, environment=None, flags=None):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return ConfigSources(file, environment or {}, flags or {}).load()

    return load


def test_values(load):
    config = load()
    assert config.forward[1] == Forward(Address("::", 8080), Address("2001:db8::1", 80))
    (path,) = config.path
    assert (path.network, path.max_rate, path.max_loss) == (ip_network("10.0.0.0/8"), 1.5e9, 0.02)


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.upper().replace("GBIT/S", "Gbit/s"),
        SAMPLE.replace("max_", "max-"),
        SAMPLE.replace("version = 1\n", "").rstrip(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "CR", "upper case", "dashes", "no version"],
)
def test_a_file_as_people_save_it(load, content):
    assert load(content) == load()


def test_flags_override_variables_which_override_the_file(load):
    environment = {
        "WARPPROXY_CONGESTION": "Cubic",
        "WARPPROXY_RELAY_MAX_FLOWS": "7",
        "WARPPROXY_FORWARD": "a:1=b:2, c:3=d:4",
        "WARPPROXY_WORKERS": "3",
        "WARPPROXY_LOG_LEVEL": "",
        "WARPPROXY_DEBUG_ANYTHING": "1",
        "WARPPROXY_SERVICE_HOST": "10.0.0.1",
        "WARPPROXY_PORT_9470_TCP_ADDR": "10.0.0.1",
    }
    config = load(environment=environment)
    assert (config.congestion, config.relay.max_flows, config.relay.workers) == ("cubic", 7, 3)
    assert list(map(str, config.forward)) == ["a:1=b:2", "c:3=d:4"]
    config = load(
        environment=environment, flags={"--congestion": "warp", "--forward": ("e:5=f:6",)}
    )
    assert (config.congestion, list(map(str, config.forward))) == ("warp", ["e:5=f:6"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("version = 2\nnew_key = 1", "has version 2, and this warpproxy reads version 1"),
        ("congeston = 'bbr'", "unknown key 'congeston': did you mean congestion?"),
        (
            "[relay]\nworkers = 0",
            "w.toml: relay.workers: must be greater than or equal to 1, not 0",
        ),
        ("[relay]\nworkers = true", "workers takes a number"),
        ("drain_timeout_s = nan", "drain_timeout_s: must be a finite number"),
        ("version =\u00a01", "replace the no-break space"),
        ("congestion = \u201cbbr\u201d", "replace the left double quotation mark"),
        ("```toml\nversion = 1\n```", "remove the Markdown fence"),
        ("relay = 3", "relay: must be a table"),
        ("a = 1\nA = 2", "'a' is set twice"),
        ("forward = ['a:1=b:2', 'a:1=c:3']", "more than one forward listens on a:1"),
        ("forward = ['a:1=b:2', '::1:80=b:2']", "forward (entry 2): '::1' is not a host"),
        ("forward = ['a:1=b:65536']", "must be a number up to 65535"),
        ("forward = ['010.0.0.1:1=b:2']", "is not a valid IP address"),
        ("[path]\nnetwork = '10.0.0.0/8'", "[[heading]]"),
        ("[[path]]\nmax_loss = '1%'", "path (entry 1).network: this key is required"),
        ("[[path]]\nnetwork = '10.1.2.3/8'", "write 10.0.0.0/8 or 10.1.2.3"),
        ("[[path]]\nnetwork = '::/0'\nmax_rate = '10 MB/s'", "is not a rate in bits"),
        ("[[path]]\nnetwork = '::/0'\nmax_rate = 100", 'write it like "100 Mbit/s"'),
        ("[[path]]\nnetwork = '::/0'\nmax_loss = 0.5", 'write it like "2%"'),
        (SAMPLE.encode("cp1252"), "line 3 is not UTF-8"),
        pytest.param("#" * (2 << 20), "over the limit of 1 MiB", id="large"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("a" + ".a" * 100_000 + " = 1", "over 16 dotted parts", id="dotted"),
        pytest.param("[a" + ". '#'" * 100_000 + "]", "over 16 dotted parts", id="quoted"),
        pytest.param(f"# {'.' * 99}\nx = '{'.' * 99}'", "unknown key 'x'", id="dots in text"),
    ],
)
def test_a_mistake_is_named(load, content, message):
    with pytest.raises(WarpproxyError) as caught:
        load(content)
    assert message in str(caught.value)


def test_a_mistake_names_its_source(load):
    with pytest.raises(WarpproxyError, match=r"^WARPPROXY_RELAY_SPLICE: must be a valid boolean"):
        load(environment={"WARPPROXY_RELAY_SPLICE": "perhaps"})
    with pytest.raises(WarpproxyError, match="did you mean WARPPROXY_CONGESTION"):
        load(environment={"WARPPROXY_CONGESTON": "bbr"})
    with pytest.raises(WarpproxyError, match=r"^--workers: must be a valid integer"):
        load(flags={"--workers": "many"})


def test_what_a_reload_cannot_change():
    new = Config.model_validate({"congestion": "bbr", "relay": {"workers": 1, "splice": False}})
    assert list(Config().changes_needing_restart(new)) == ["congestion", "relay.workers"]


def test_check(tmp_path):
    file = tmp_path / "w.toml"
    file.write_text(SAMPLE)
    assert run_script("warpproxy", "check", file).stdout == f"{file} is valid\n"
    file.write_text('"a\\nb" = 1')
    done = run_script("warpproxy", "check", "--config", file)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)


@quick
@given(st.ip_addresses(), st.integers(0, 65535))
def test_an_address_survives_text_and_the_native_form(ip, port):
    address = Address(str(ip), port)
    assert Address.parse(str(address)) == address
    unpacked = sockaddr.unpack(sockaddr.pack(address))
    assert (unpacked.ip, unpacked.port) == (ip, port)


@quick
@given(st.text("0123456789.:[]=/%afMbit s\n²", max_size=24))
def test_values_are_parsed_or_refused(text):
    for parse in (Forward.parse, Address.parse, parse_network, parse_rate_bps, parse_percentage):
        with contextlib.suppress(ValueError):
            assert parse(text) == parse(f" {text} ")


@quick
@given(st.integers(0, len(SAMPLE)), st.integers(0, 12), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused(load, at, cut, insert):
    raw = SAMPLE.encode()
    with contextlib.suppress(WarpproxyError):
        assert load(raw[:at] + insert + raw[at + cut :]).version == 1


@quick
@given(st.sampled_from(sorted(variable_keys())), st.text(max_size=8))
def test_any_variable_is_read_or_refused(name, value):
    with contextlib.suppress(WarpproxyError):
        assert ConfigSources(environment={name: value}).load().version == 1


def test_the_descriptor_budget():
    config = RelayConfig(workers=2, max_buffer_bytes=1 << 30)
    assert budget.plan(config, 20_000) == budget.Budget(2, 9485, 256, 1 << 30)
    assert budget.plan(config, 1024) == budget.Budget(2, 413, 32, 1 << 30)
    with pytest.raises(WarpproxyError, match="raise `ulimit -n`"):
        budget.plan(RelayConfig(max_flows=600), 1024)


def test_the_manual_has_a_valid_example_and_names_every_key(load):
    docs = Path(__file__).parents[2] / "docs"
    manual, reference = (
        (docs / f"{page}.md").read_text() for page in ("configuration", "reference")
    )
    assert load(manual.split("```toml")[1].split("```")[0]).congestion == "warp"
    keys = {*Config.model_fields, *RelayConfig.model_fields, *PathConfig.model_fields}
    assert [key for key in keys if not re.search(rf"`\[*{key}\]*[`=]", reference)] == []


def test_an_option_that_takes_one_value_is_refused_twice():
    twice = run_script("warpproxy", "check", "--sidecar", "--holdout=5", "--holdout", "6")
    assert (twice.returncode, "--holdout takes one value" in twice.stderr) == (2, True)
    assert run_script("warpproxy", "check", "--sidecar", "--bypass=:1", "--bypass=:2").stdout
