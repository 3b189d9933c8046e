"""Drives the guest's systemd. It imports only the standard library, since emulation makes imports slow."""

import os
import subprocess
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONFIG = Path("/etc/kvrouterd/kvrouterd.toml")
POOL = Path("/run/kvrouterd/host.pool")
ROUTER, NODE, GATEWAY = UNITS = tuple(f"kvrouterd-{role}" for role in ("router", "node", "gateway"))
HTTP_PORTS = {ROUTER: 7401, NODE: 7411, GATEWAY: 7431}
MIB = 1 << 20

_ENGINE = """
import sys, numpy as np
from kvrouterd_client import Client, page_hashes
action, count = sys.argv[1], int(sys.argv[2])
pages = np.arange(count << 17, dtype=np.int64).reshape(count, -1)
kv = pages if action == "store" else np.zeros_like(pages)
with Client("unix:/run/kvrouterd/node.sock") as client:
    cache = client.register(model="deployed", page_tokens=1, layers=[kv])
    result = getattr(cache, action)(page_hashes(range(count), 1), range(count), timeout=120).result()
assert result.pages == count and (kv == pages).all(), result
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def eventually(condition, timeout_s=300):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s, f"waited {timeout_s} s"
        time.sleep(0.5)


def show(unit, name):
    return run("systemctl", "show", "--value", f"--property={name}", unit).strip()


def number(unit, name):
    return int(show(unit, name))


def journal(unit):
    return run("journalctl", "--output=cat", f"--unit={unit}")


def get(unit, path):
    with urllib.request.urlopen(f"http://127.0.0.1:{HTTP_PORTS[unit]}{path}", timeout=60) as response:
        return response.read().decode()


def engine(action, pages):
    """Stores known pages of 1 MiB, or loads and checks them, as another user in the group kvrouterd."""
    python = ("/opt/kvrouterd/bin/python", "-c", _ENGINE)
    run(*python, action, pages, user="nobody", group="kvrouterd", extra_groups=[], cwd="/")


def signal_and_await_restart(units, signal_number):
    pids = {unit: number(unit, "MainPID") for unit in units}
    for pid in pids.values():
        assert pid
        os.kill(pid, signal_number)
    for unit, pid in pids.items():
        eventually(lambda unit=unit, pid=pid: number(unit, "MainPID") not in (0, pid))
        eventually(lambda unit=unit: show(unit, "SubState") == "running")
