from contextlib import ExitStack

import pytest

from tests.gateway.simulated import SimulatedEngine


@pytest.fixture
def simulate():
    with ExitStack() as stack:

        def start(*arguments, **options):
            stack.callback((engine := SimulatedEngine(*arguments, **options)).close)
            return engine

        yield start
