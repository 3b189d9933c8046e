import os
from unittest import mock

import pytest

from kvrouterd_client._protocol import tracing
from tests.tracing.collector import Collector


@pytest.fixture(scope="module")
def collector():
    """The tests' own process traces too, once it has made a client with the variables set."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    with Collector() as collector, mock.patch.dict(os.environ, others, clear=True):
        yield collector
        tracing.stop()
