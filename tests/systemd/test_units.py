import signal
from itertools import pairwise
from pathlib import Path

import pytest

from tests.systemd.units import (
    GATEWAY,
    MIB,
    NODE,
    POOL,
    ROOT,
    ROUTER,
    UNITS,
    engine,
    eventually,
    get,
    journal,
    number,
    run,
    show,
    signal_and_await_restart,
)

pytestmark = [pytest.mark.systemd, pytest.mark.timeout(900)]


def test_the_manuals_commands_start_three_hardened_daemons(installed):
    assert "127.0.0.1:7410" in installed
    for unit in UNITS:
        assert (show(unit, "SubState"), number(unit, "NRestarts")) == ("running", 0)
        get(unit, "/readyz")
        status = Path(f"/proc/{number(unit, 'MainPID')}/status").read_text()
        assert "Seccomp:\t2" in status and "NoNewPrivs:\t1" in status and "Uid:\t0" not in status


def test_a_crash_and_a_restart_keep_the_cache(running):
    engine("store", 8)
    signal_and_await_restart([NODE], signal.SIGKILL)
    get(NODE, "/readyz")
    run("systemctl", "restart", NODE)
    # systemctl returns at the node's notification, so this needs no wait.
    get(NODE, "/readyz")
    engine("load", 8)


def test_the_watchdog_restarts_stuck_daemons_and_their_dumps_hold_no_memory(running):
    engine("store", 8)
    for unit in UNITS:
        assert "Watchdog timeout" not in journal(unit)
        assert number(unit, "LimitCORE") == 0
    # The kernel ignores LimitCORE when it pipes a dump to a program.
    Path("/proc/sys/kernel/core_pattern").write_text("|/bin/dd of=/run/core.%p")
    dumps = [Path(f"/run/core.{number(unit, 'MainPID')}") for unit in UNITS]
    signal_and_await_restart(UNITS, signal.SIGSTOP)
    for unit, dump in zip(UNITS, dumps, strict=True):
        assert "Failed with result 'watchdog'" in journal(unit)
        # Each process has this in its environment, on its stack.
        assert dump.stat().st_size and b"WATCHDOG_USEC=" not in dump.read_bytes()
    engine("load", 8)


def test_the_units_stop_from_the_gateway_down_and_free_the_pool(running, override):
    """The engine is a script, which notes at SIGTERM whether its node is drained."""
    script = Path("/run/engine.sh")
    script.write_text(
        "trap 'curl -s 127.0.0.1:7411/metrics | grep ^kvrouterd_drained; exit' TERM\nsleep infinity & wait\n"
    )
    Path("/run/systemd/system/engine.service").write_text(
        f"[Service]\nExecStart=sh {script}\nUser=nobody\nGroup=kvrouterd\nKillMode=mixed\n"
    )
    override("engine", (ROOT / "deploy/systemd/engine.conf").read_text())
    run("systemctl", "start", "engine")
    run("systemctl", "restart", "engine")
    eventually(lambda: "kvrouterd_drained 1.0" in journal("engine"), 30)
    assert "kvrouterd_drained 0.0" in get(NODE, "/metrics")

    # A shutdown stops all units in one transaction, and so does a unit that conflicts with them.
    order = (GATEWAY, "engine", NODE, ROUTER)
    names = " ".join(f"{unit}.service" for unit in order)
    run("systemd-run", f"--property=Conflicts={names}", f"--property=After={names}", "-r", "true")
    for first, second in pairwise(order):
        assert number(first, "InactiveEnterTimestampMonotonic") > 0
        assert number(first, "InactiveEnterTimestampMonotonic") <= number(
            second, "ActiveExitTimestampMonotonic"
        )
    assert [(show(unit, "SubState"), show(unit, "Result")) for unit in UNITS] == [("dead", "success")] * 3
    assert not POOL.parent.exists()


def test_quick_failures_never_end_the_restarts(override):
    for unit in UNITS:
        override(unit, "[Service]\nExecStart=\nExecStart=false\nRestartSec=100ms\n")
    run("systemctl", "restart", "--no-block", *UNITS)
    for unit in UNITS:
        eventually(lambda unit=unit: number(unit, "NRestarts") > 2 * number(unit, "StartLimitBurst"), 60)


def test_invalid_settings_end_the_restarts(override):
    override(ROUTER, "[Service]\nEnvironment=KVROUTERD_LISTEN=nowhere\n")
    run("systemctl", "restart", "--no-block", ROUTER)
    eventually(lambda: (show(ROUTER, "SubState"), show(ROUTER, "ExecMainStatus")) == ("failed", "2"))
    assert "nowhere" in journal(ROUTER)


def memory_of(unit, name):
    folder = Path(f"/sys/fs/cgroup{show(unit, 'ControlGroup')}")
    rows = (folder / "memory.stat").read_text() + (folder / "memory.events").read_text()
    return int(dict(map(str.split, rows.splitlines()))[name])


def test_the_pool_is_charged_to_the_node_and_fills_under_its_memory_limit(override):
    run("systemctl", "stop", NODE)
    override(NODE, "[Service]\nMemoryMax=512M\n")
    run("systemctl", "start", NODE)
    assert memory_of(NODE, "shmem") >= 256 * MIB
    engine("store", 224)
    assert (memory_of(NODE, "oom_kill"), number(NODE, "NRestarts")) == (0, 0)
    signal_and_await_restart([NODE], signal.SIGKILL)
    engine("load", 224)
    assert (memory_of(NODE, "oom_kill"), number(NODE, "NRestarts")) == (0, 1)


def test_a_memory_limit_below_the_pool_is_named(override):
    run("systemctl", "stop", NODE)
    override(NODE, "[Service]\nMemoryMax=250M\n")
    run("systemctl", "start", "--no-block", NODE)
    eventually(lambda: f"the cgroup's memory limit is {250 * MIB}" in journal(NODE))
