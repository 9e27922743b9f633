import base64

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.admin import TOKEN
from warpproxy.admin.guard import Guard
from warpproxy.config import ConfigSources
from warpproxy.errors import WarpproxyError

LOCAL = Guard(None, on_loopback=True, allowed_hosts=frozenset({"proxy.example"}))
LOCAL_WITH_TOKEN = Guard(TOKEN, on_loopback=True, allowed_hosts=frozenset())
EXPOSED = Guard(TOKEN, on_loopback=False, allowed_hosts=frozenset())
BEARER = f"Bearer {TOKEN}"
BASIC = "Basic " + base64.b64encode(f"anyone:{TOKEN}".encode()).decode()


def status(guard, method="GET", path="/metrics", host="127.0.0.1", authorization=None):
    refusal = guard.check(method, path, host, authorization)
    return refusal.status if refusal else 200


@pytest.mark.parametrize(
    ("guard", "method", "authorization", "expected"),
    [
        (LOCAL, "GET", None, 200),
        (LOCAL, "POST", None, 403),
        (LOCAL, "POST", "Bearer ", 403),
        (LOCAL_WITH_TOKEN, "GET", None, 200),
        (LOCAL_WITH_TOKEN, "POST", None, 401),
        (LOCAL_WITH_TOKEN, "POST", BEARER, 200),
        (EXPOSED, "GET", None, 401),
        (EXPOSED, "GET", BEARER[:-1], 401),
        (EXPOSED, "GET", BEARER, 200),
        (EXPOSED, "GET", BASIC, 200),
        (EXPOSED, "GET", "Basic é", 401),
        (EXPOSED, "POST", BASIC, 401),
    ],
)
def test_who_needs_the_token(guard, method, authorization, expected):
    assert status(guard, method, authorization=authorization) == expected


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/inservice"])
def test_probes_are_open(path):
    assert status(EXPOSED, path=path, host="balancer.example") == 200


@pytest.mark.parametrize("host", ["localhost:9470", "[::1]:80", "10.1.2.3", "Proxy.Example.:1"])
def test_known_hosts(host):
    assert status(LOCAL, host=host) == 200


@pytest.mark.parametrize(
    "host",
    [None, "", "other.example", "localhost.other.example", "127.0.0.1.example", "[::1", "a:1:2"],
)
def test_unknown_hosts(host):
    assert status(LOCAL, host=host) == 403


@settings(derandomize=True, deadline=None)
@given(st.text(), st.sampled_from(["", "Bearer ", "Basic "]), st.text())
def test_no_header_passes_without_the_token(host, scheme, credentials):
    assert status(EXPOSED, host=host, authorization=scheme + credentials) in (401, 403)
    assert status(EXPOSED, authorization=scheme + credentials) == 401


def load(environment):
    return ConfigSources(environment={f"WARPPROXY_{k}": v for k, v in environment.items()}).load()


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"ADMIN": "0.0.0.0:9470"}, "needs a token"),
        ({"ADMIN": "gateway.example:9470"}, "needs a token"),
        ({"ADMIN_TOKEN": "secret"}, "16 to 512"),
        ({"ADMIN_TOKEN_FILE": "/dev/null"}, "16 to 512"),
        ({"ADMIN_TOKEN_FILE": "/no/such/file"}, "cannot read the token file"),
        ({"ADMIN_TOKEN": TOKEN, "ADMIN_TOKEN_FILE": "/dev/null"}, "keep one"),
        ({"ADMIN_ALLOWED_HOSTS": "*.example"}, "no port or wildcard"),
    ],
)
def test_unsafe_settings_are_refused(environment, message):
    with pytest.raises(WarpproxyError, match=message) as error:
        load(environment)
    assert "secret" not in str(error.value)


def test_a_token_file_may_be_saved_by_any_editor(tmp_path):
    file = tmp_path / "token"
    file.write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    assert load({"ADMIN": "[::]:1", "ADMIN_TOKEN_FILE": str(file)}).admin.read_token() == TOKEN


def test_the_token_is_never_printed():
    config = load({"ADMIN_TOKEN": TOKEN, "ADMIN": "OFF"})
    assert config.admin.listen is None
    assert TOKEN not in config.model_dump_json() + repr(config)


def test_public_metrics_open_nothing_else():
    guard = Guard(TOKEN, on_loopback=False, allowed_hosts=frozenset(), public_metrics=True)
    assert status(guard) == 200
    assert status(guard, path="/api/v1/flows") == status(guard, "POST") == 401
    assert status(guard, host="rebound.example") == 403
