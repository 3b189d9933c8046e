"""Hosts in network namespaces, joined by a switch that can cut, drop, delay and slow their packets.

The switch is a process between TUN devices, so it needs neither netem nor iptables. A test that uses it is
marked `@isolated`, and runs in namespaces of its own, from which nothing else can be reached.
"""

import ctypes
import fcntl
import functools
import heapq
import json
import os
import random
import select
import socket
import struct
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count

from kvrouterd.cli.cluster import Daemon, start_child

DEVICE, MTU = "wire0", 32_000
_CLONE_NEWNET, _TUNSETIFF, _TUN_WITHOUT_HEADER = 0x40000000, 0x400454CA, 0x1001
_QUEUE_S = 0.1
_ISOLATED = "TEST_IS_ISOLATED"
_libc = ctypes.CDLL(None, use_errno=True)


def isolated(test):
    """Runs a test with its own network, processes and /dev/shm, as root of a user namespace."""

    @functools.wraps(test)
    def run(**fixtures):
        if os.environ.get(_ISOLATED):
            return test(**fixtures)
        namespaces = "--user --map-root-user --net --ipc --mount --pid --mount-proc --kill-child"
        # UCX looks for devices in /sys, and those of every host have the same names.
        prepare = 'ip link set lo up && mount -t sysfs sys /sys && mount -t tmpfs shm /dev/shm && "$@"'
        name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        pytest = [
            sys.executable,
            "-m",
            "pytest",
            "-qs",
            "--tb=short",
            "-m",
            "",
            "-p",
            "no:cacheprovider",
            name,
        ]
        environment = {**os.environ, _ISOLATED: "1", "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        done = subprocess.run(
            ["unshare", *namespaces.split(), "sh", "-c", prepare, "-", *pytest], env=environment
        )
        assert done.returncode == 0, "it failed, or needs unshare, ip, user namespaces and /dev/net/tun"
        return None

    return run


def _call(function, *arguments):
    if function(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _own_namespace():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


class Host:
    """Host 1 is the test's own namespace."""

    def __init__(self, number):
        self.number, self.ip = number, f"10.77.0.{number}"
        self._namespace = _own_namespace()
        if number > 1:
            with self.entered():
                _call(_libc.unshare, _CLONE_NEWNET)
                self._namespace = _own_namespace()
        with self.entered():
            self.wire = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
            fcntl.ioctl(self.wire, _TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), _TUN_WITHOUT_HEADER))
            script = f"link set lo up\naddr add {self.ip}/24 dev {DEVICE}\nlink set {DEVICE} mtu {MTU} up\n"
            subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)

    @contextmanager
    def entered(self):
        """This thread's new sockets and children are on the host."""
        outer = _own_namespace()
        _call(_libc.setns, self._namespace, _CLONE_NEWNET)
        try:
            yield
        finally:
            _call(_libc.setns, outer, _CLONE_NEWNET)
            os.close(outer)


class HostedDaemon(Daemon):
    def __init__(self, cluster, host, role, *flags):
        self.host, folder = host, cluster.folder / str(len(cluster.daemons))
        listen, http = f"{host.ip}:7400", f"{host.ip}:7401"
        flags = ["--listen", listen, "--http", http, "--insecure", *flags]
        super().__init__(folder, role, *flags, *["--state-dir", str(folder)] * (role == "node"))
        self.listen, self.http = listen, http
        cluster.daemons.append(self)

    def start(self, *flags):
        with self.host.entered():
            super().start(*flags)


class Network:
    def __init__(self, hosts):
        assert os.environ.get(_ISOLATED), "mark the test @isolated"
        # Otherwise UCX would find that the hosts share a machine.
        os.environ.update(UCX_NET_DEVICES=DEVICE, UCX_TLS="tcp")
        wired = [Host(number) for number in range(1, hosts + 2)]
        self.hosts, wires = wired[1:], [host.wire for host in wired]
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            descriptors = [theirs.fileno(), *wires]
            self._switch = start_child(__name__, *map(str, descriptors), pass_fds=descriptors)
        self._rules = []
        self.packets()

    def impair(self, sources, targets, *, loss=0.0, delay_s=0.0, bytes_per_s=0, one_way=False):
        """Returns what mends it. A loss of 1 is a cut that neither end is told of."""
        pairs = [(source.host.number, target.host.number) for source in sources for target in targets]
        pairs += [] if one_way else [pair[::-1] for pair in pairs]
        self._rules.append(rule := [pairs, loss, delay_s, bytes_per_s])
        self.packets()

        def mend():
            self._rules.remove(rule)
            self.packets()

        return mend

    def packets(self):
        """Gives the switch its rules. Returns its counts of what it passed, dropped and delayed."""
        self._control.send(json.dumps(self._rules).encode())
        return json.loads(self._control.recv(1 << 16))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._control.close()
        self._switch.wait()


class _Switch:
    def __init__(self, control, wires):
        self._control, self._wires = control, wires
        self._rules, self._free_at_s, self._held, self._order = {}, {}, [], count()
        self._counts, self._random = Counter(passed=0, dropped=0, delayed=0), random.Random(0)

    def run(self):
        while True:
            wait_s = max(0, self._held[0][0] - time.monotonic()) if self._held else None
            for ready in select.select([self._control, *self._wires], [], [], wait_s)[0]:
                if ready is not self._control:
                    with suppress(BlockingIOError):
                        for _ in range(16):
                            self._route(os.read(ready, MTU))
                elif message := self._control.recv(1 << 20):
                    self._rules = {}
                    for pairs, *rule in json.loads(message):
                        for pair in map(tuple, pairs):
                            self._rules[pair] = list(map(max, rule, self._rules.get(pair, rule)))
                    self._control.send(json.dumps(self._counts).encode())
                else:
                    return
            while self._held and self._held[0][0] <= time.monotonic():
                self._pass(heapq.heappop(self._held)[2])

    def _route(self, packet):
        if packet[0] >> 4 != 4 or not 1 <= packet[19] <= len(self._wires):
            return
        if not (rule := self._rules.get(pair := (packet[15], packet[19]))):
            self._pass(packet)
            return
        (loss, delay_s, bytes_per_s), now_s = rule, time.monotonic()
        sent_at_s = max(now_s, self._free_at_s.get(pair, 0))
        if self._random.random() < loss or sent_at_s > now_s + _QUEUE_S:
            self._counts["dropped"] += 1
            return
        self._counts["delayed"] += bool(delay_s or bytes_per_s)
        self._free_at_s[pair] = sent_at_s + (len(packet) / bytes_per_s if bytes_per_s else 0)
        heapq.heappush(self._held, (self._free_at_s[pair] + delay_s, next(self._order), packet))

    def _pass(self, packet):
        self._counts["passed"] += 1
        os.write(self._wires[packet[19] - 1], packet)


if __name__ == "__main__":
    _control, *_wires = map(int, sys.argv[1:])
    _Switch(socket.socket(fileno=_control), _wires).run()
