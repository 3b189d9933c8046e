"""Real Redis or Valkey servers on loopback: alone, as a cluster, or watched by Sentinels."""

import os
import shutil
import subprocess
from contextlib import ExitStack, suppress

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvrouterd.cli.cluster import free_address
from tests.support import eventually

PROGRAM = os.environ.get("INDEX_SERVER", "redis-server")
SERVICE = "index"
# How long a primary is silent before a replica takes its place.
_DOWN_AFTER_MS = 2000


def free_port():
    return int(free_address().rpartition(":")[2])


class Server:
    """It keeps no data across a restart. `settings` are lines of its configuration file."""

    def __init__(self, folder, *settings, password=None, is_sentinel=False):
        assert shutil.which(PROGRAM), f"{PROGRAM} is not installed: `make test` installs it"
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._folder = folder / str(self.port)
        self._folder.mkdir()
        lines = ["bind 127.0.0.1", f"port {self.port}", f'dir "{self._folder}"', *settings]
        lines += [f'requirepass "{password}"'] if password else []
        lines += [] if is_sentinel else ['save ""', "repl-diskless-sync-delay 0"]
        (self._folder / "conf").write_text("\n".join(lines) + "\n")
        self._command = [PROGRAM, self._folder / "conf", *["--sentinel"] * is_sentinel]
        # A Sentinel closes a server's connections when it changes the server's role.
        retry = Retry(NoBackoff(), 1)
        self.client = redis.Redis("127.0.0.1", self.port, password=password, retry=retry, protocol=2)
        self.call = self.client.execute_command

    def start(self):
        def answers():
            assert self.process.poll() is None, (self._folder / "log").read_text()
            with suppress(redis.ConnectionError):
                return self.client.ping()

        (self._folder / "dump.rdb").unlink(missing_ok=True)
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        eventually(answers)

    def stop(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def is_primary(self):
        return self.client.info("replication")["role"] == "master"

    def is_in_step_with(self, primary):
        offset = primary.client.info("replication")["master_repl_offset"]
        own = self.client.info("replication")
        return own.get("master_link_status") == "up" and own["master_repl_offset"] >= max(offset, 1)

    def stop_replicating(self, primary):
        """It stays a replica, but its primary refuses it from now on."""
        self.call("CONFIG", "SET", "masteruser", "nobody", "masterauth", "wrong")
        primary.call("CLIENT", "KILL", "TYPE", "replica")


class Servers(ExitStack):
    """Stops the servers that it has started."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def one(self, *settings, **options):
        server = Server(self._folder, *settings, **options)
        self.callback(server.stop)
        server.start()
        return server

    def replica_of(self, primary, password):
        replica = self.one(f"replicaof 127.0.0.1 {primary.port}", f"masterauth {password}", password=password)
        primary.call("PUBLISH", "offset", "moves")
        eventually(lambda: replica.is_in_step_with(primary))
        return replica

    def sentinel(self, primary, *settings, quorum=1, password=None):
        watch = [
            f"sentinel monitor {SERVICE} 127.0.0.1 {primary.port} {quorum}",
            f"sentinel down-after-milliseconds {SERVICE} {_DOWN_AFTER_MS}",
            f"sentinel failover-timeout {SERVICE} {3 * _DOWN_AFTER_MS}",
        ]
        return self.one(*watch, *settings, password=password, is_sentinel=True)

    def cluster(self, *settings, spares=0, password=None):
        """Three primaries with equal ranges of slots, then the spares, which have none."""
        bus_ports = [free_port() for _ in range(3 + spares)]
        settings = ("cluster-enabled yes", *settings)
        servers = [self.one(f"cluster-port {port}", *settings, password=password) for port in bus_ports]
        for number, server in enumerate(servers):
            server.call("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            if number < 3:
                server.call("CLUSTER", "ADDSLOTSRANGE", 16384 * number // 3, 16384 * (number + 1) // 3 - 1)
        for number, server in enumerate(servers):
            for other, bus_port in zip(servers[:number], bus_ports, strict=False):
                server.call("CLUSTER", "MEET", "127.0.0.1", other.port, bus_port)
        eventually(lambda: all(b"cluster_state:ok" in each.call("CLUSTER", "INFO") for each in servers))
        return servers

    def cluster_with_replicas(self, password):
        """Three pairs of a primary and its replica."""
        settings = f"cluster-node-timeout {_DOWN_AFTER_MS}", "cluster-replica-validity-factor 0"
        servers = self.cluster(*settings, f"masterauth {password}", spares=3, password=password)
        pairs = list(zip(servers[:3], servers[3:], strict=True))
        for primary, replica in pairs:
            replica.call("CLUSTER", "REPLICATE", primary.call("CLUSTER", "MYID"))
        eventually(lambda: all(each.call("CLUSTER", "NODES").count(b"slave") == 3 for each in servers))
        return pairs


def stored_pages(servers):
    names = [(each, name) for each in servers for name in each.client.keys("kvrouterd:2:{*}:??")]
    return sum(each.client.hlen(name) for each, name in names)
