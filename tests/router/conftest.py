import shutil
import subprocess
from contextlib import ExitStack, suppress

import pytest
import redis

from kvrouterd.cli.cluster import free_address
from kvrouterd_client._protocol import kernel
from tests.support import eventually


class Server:
    """A real redis-server on loopback, with nothing on disk but its cluster settings."""

    def __init__(self, folder, clustered):
        assert shutil.which("redis-server"), "redis-server is not installed: `make test` installs it"
        self.port, self.bus_port = (int(free_address().rpartition(":")[2]) for _ in "ab")
        self._command = [
            "redis-server",
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--save",
            "",
            "--dir",
            folder,
        ]
        if clustered:
            self._command += ["--cluster-enabled", "yes", "--cluster-port", str(self.bus_port)]
            self._command += ["--cluster-config-file", f"{self.port}.conf"]
        self.client = redis.Redis("127.0.0.1", self.port, retry=None)
        self.start()

    def start(self):
        def answers():
            with suppress(redis.ConnectionError):
                return self.client.ping()

        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        eventually(answers)

    def stop(self):
        self.client.close()
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="session", params=["memory", "redis", "redis cluster"])
def servers(request, tmp_path_factory):
    """The servers of one kind of index. There are none for the router's own memory."""
    count, folder = (
        {"memory": 0, "redis": 1, "redis cluster": 3}[request.param],
        tmp_path_factory.mktemp("redis"),
    )
    with ExitStack() as cleanup:
        servers = []
        for number in range(count):
            servers.append(server := Server(folder, clustered=count > 1))
            cleanup.callback(server.stop)
            if count > 1:
                slots = 16384 * number // count, 16384 * (number + 1) // count - 1
                server.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
                server.client.execute_command(
                    "CLUSTER", "MEET", "127.0.0.1", servers[0].port, servers[0].bus_port
                )
        if count > 1:
            eventually(
                lambda: all(
                    "state:ok" in str(each.client.execute_command("CLUSTER", "INFO")).replace("': '", ":")
                    for each in servers
                )
            )
        yield servers


@pytest.fixture(scope="module", params=["native", "numpy"])
def either_kernel(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "numpy":
            patch.setattr(kernel, "INSTRUCTION_SETS", ())
        yield


@pytest.fixture(scope="session")
def index_flags(servers):
    return ["--index", f"redis://127.0.0.1:{servers[0].port}"] if servers else []
