import json
import logging
import sys
from ipaddress import ip_address

from warpproxy.json_log import JsonFormatter


def test_a_record_is_one_line_with_its_extras_and_its_exception():
    try:
        raise ValueError("bad")
    except ValueError:
        failure = sys.exc_info()
    extra = {"peer": ip_address("::1"), "level": "forged"}
    record = logging.getLogger().makeRecord(
        "warpproxy.x", logging.WARNING, "", 0, "to %s", ('a"\nb',), failure, extra=extra
    )
    record.created = 1.5
    line = JsonFormatter().format(record)
    assert "\n" not in line
    parsed = json.loads(line)
    assert parsed.pop("exception").endswith("ValueError: bad")
    assert parsed == {
        "time": "1970-01-01T00:00:01.500Z",
        "level": "warning",
        "logger": "warpproxy.x",
        "message": 'to a"\nb',
        "peer": "::1",
    }
