"""The emulator's own tests, on netem. They need a kernel that has it:

scripts/guest.sh --virtual-time .venv/bin/pytest tests/guest/check_netem.py
"""

import pytest

from netns.test_links import test_delay_jitter_and_loss, test_tcp_fills_the_rate_and_the_buffer

__all__ = ["test_delay_jitter_and_loss", "test_tcp_fills_the_rate_and_the_buffer"]


@pytest.fixture
def kind():
    return "netem"
