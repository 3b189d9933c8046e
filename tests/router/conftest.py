import pytest

from kvrouterd_client._protocol import kernel
from tests.router.servers import Servers


@pytest.fixture(scope="session", params=["memory", "redis", "redis cluster"])
def servers(request, tmp_path_factory):
    """The servers of one kind of index. There are none for the router's own memory."""
    with Servers(tmp_path_factory.mktemp("redis")) as start:
        if request.param == "memory":
            yield []
        else:
            yield [start.one()] if request.param == "redis" else start.cluster()


@pytest.fixture
def start(tmp_path):
    """For a test that harms servers, or needs its own."""
    with Servers(tmp_path) as start:
        yield start


@pytest.fixture(scope="module", params=["native", "numpy"])
def either_kernel(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "numpy":
            patch.setattr(kernel, "INSTRUCTION_SETS", ())
        yield


@pytest.fixture(scope="session")
def index_flags(servers):
    return ["--index", f"redis://127.0.0.1:{servers[0].port}"] if servers else []
