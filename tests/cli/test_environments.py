"""The daemons and commands as people run them: in a container, under a low limit, with a slip in a file."""

import json
import lzma
import os
import resource
import signal
import subprocess
import sys

import pytest

from kvrouterd_client._protocol.endpoint import Endpoint
from tests.support import MIB, command


def test_as_pid_1_a_stop_during_the_imports_counts(tmp_path):
    """Only root can make a real PID 1, so this ignores the signal as the kernel would."""
    (tmp_path / "click.py").write_text(
        "import os, time\nos.kill(int(os.readlink('/proc/self')), 15)\ntime.sleep(60)"
    )
    program = (
        "import os, signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); os.getpid = lambda: 1;"
        "from kvrouterd.__main__ import main; main()"
    )
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    }
    done = subprocess.run([sys.executable, "-c", program], env=variables, timeout=30)
    assert done.returncode == 128 + signal.SIGTERM


def test_a_daemon_raises_its_soft_limit_on_descriptors(cluster):
    limits = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1000, hard - 1), hard))
    try:
        daemons = cluster.router(), cluster.node(MIB, None)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    cluster.wait_ready()
    for daemon in daemons:
        assert resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KVROUTERD_STATE_DIR", "~/state")
    (tmp_path / "node.toml").write_text('disk-pool = "~/kv=1GiB"')
    values = json.loads(command("config", "check", "node", "--json", "--config=~/node.toml").stdout)
    assert values["disk-pool"]["value"] == f"{tmp_path}/kv=1GiB"
    assert values["socket"]["value"] == f"{tmp_path}/state/node.sock"
    monkeypatch.setenv("HOME", "/home/me")
    assert str(Endpoint("unix:~/node.sock", None)) == "unix:/home/me/node.sock"
    for path in ("~no-such-user/kv", "$HOME/kv"):
        assert "write the path out" in str(
            command("config", "check", "node", f"--state-dir={path}").exception
        )


@pytest.mark.parametrize(
    "line", ["host-pool = 8GiB", 'host-pool =\u00a0"8GiB"', "host-pool = \u201c8GiB\u201d"]
)
def test_a_slip_in_the_config_file_is_told_what_is_expected(tmp_path, line):
    (tmp_path / "node.toml").write_text(f"[node]\n{line}\n")
    message = str(command("config", "check", "node", "--config", tmp_path / "node.toml").exception)
    assert all(each in message for each in ("line 2", "ASCII spaces", "straight quotes"))


@pytest.mark.parametrize(
    "wrap",
    [lambda row: json.dumps([row], indent=2).encode(), lambda row: lzma.compress(json.dumps(row).encode())],
)
def test_a_trace_in_another_wrapping_is_told_what_is_expected(tmp_path, wrap):
    (tmp_path / "trace").write_bytes(wrap({"timestamp": 0, "hash_ids": [1]}))
    result = command("replay", tmp_path / "trace")
    message = result.stderr + str(result.exception)
    assert "one JSON object on each line" in message and "gzip" in message
