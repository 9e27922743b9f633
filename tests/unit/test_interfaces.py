from hypothesis import given, settings
from hypothesis import strategies as st

from warpproxy.admin.interfaces import MAX_INTERFACES, InterfaceCounters, parse_interfaces

HEADINGS = "Inter-|   Receive\n face |bytes\n"
LINE = "  eth0:" + " ".join(str(number) for number in range(1, 17)) + "\n"


def test_the_columns():
    assert parse_interfaces(HEADINGS + LINE) == [
        InterfaceCounters("eth0", "receive", bytes=1, packets=2, errors=3, drops=4),
        InterfaceCounters("eth0", "transmit", bytes=9, packets=10, errors=11, drops=12),
    ]


def test_devices_are_bounded():
    assert len(parse_interfaces(HEADINGS + LINE * 1000)) == 2 * MAX_INTERFACES


@settings(derandomize=True, deadline=None)
@given(st.text(max_size=30))
def test_a_strange_line_does_not_hide_the_next(text):
    assert len(parse_interfaces(f"{HEADINGS}{text}\n{LINE}")) == 2
