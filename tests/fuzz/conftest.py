"""Seeded runs of spoilt input through compiled code. `make sanitize` runs them, and for longer."""

import os
import random

import pytest


@pytest.fixture
def rng(request):
    """FUZZ_SEED picks another run."""
    return random.Random(f"{os.environ.get('FUZZ_SEED', '1')} {request.node.name}")


@pytest.fixture
def rounds():
    return int(os.environ.get("FUZZ_ROUNDS", "300"))
