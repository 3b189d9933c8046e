import configparser
import re
import socket
import subprocess

import pytest

from tests.deploy.sandbox import ROOT, Container, check_settings, engine, run
from tests.support import eventually

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]

FOLDER = ROOT / "deploy/systemd"
UNITS = {role: FOLDER / f"kvrouterd-{role}.service" for role in ("router", "node", "gateway")}


def service(role):
    unit = configparser.ConfigParser(interpolation=None, strict=False)
    unit.read(UNITS[role])
    return unit["Service"]


def test_systemd_accepts_the_units_and_finds_them_hardened(network, tmp_path):
    host = network.host()
    root = Container(host, mounts={"/run/units": FOLDER, "/tmp": host.tmpfs("size=8m")}, user="0:0")
    done = subprocess.run(
        root.command(["systemd-analyze", "verify", *(f"/run/units/{unit.name}" for unit in UNITS.values())]),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    run("systemd-analyze", "security", "--offline=true", "--threshold=25", *UNITS.values())
    (tmp_path / "etc").mkdir()
    run("systemd-sysusers", f"--root={tmp_path}", FOLDER / "sysusers.conf")
    assert (tmp_path / "etc/passwd").read_text().startswith(service("node")["User"] + ":")


def test_the_commented_settings_are_valid_too(tmp_path):
    (tmp_path / "token").write_text("0123456789abcdef")
    text = re.sub(r"^# (?=\S+ = )", "", (FOLDER / "kvrouterd.toml").read_text(), flags=re.MULTILINE)
    (tmp_path / "fleet.toml").write_text(text.replace("/etc/kvrouterd", str(tmp_path)))
    for role in UNITS:
        assert check_settings(role, "--config", tmp_path / "fleet.toml")["listen"].startswith("0.0.0.0:")


def test_the_units_start_a_cluster_whose_restart_keeps_the_cache(network):
    """Plays systemd, as far as the user, the folders, the variables and the notifications go."""
    host, inbox = network.host(), network.scratch() / "notify"
    unit = service("node")
    assert unit.getboolean("PrivateTmp")
    runtime = f"/run/{unit['RuntimeDirectory']}"
    mounts = {
        runtime: host.tmpfs(f"uid=10001,gid=10001,mode={unit['RuntimeDirectoryMode']}"),
        "/etc/kvrouterd/kvrouterd.toml": FOLDER / "kvrouterd.toml",
        "/run/notify": inbox,
        "/tmp": host.tmpfs("size=8m"),
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(inbox))
        manager.settimeout(60)
        inbox.chmod(0o666)

        def start(role):
            variables = dict(each.split("=") for each in service(role).get("Environment", "").split())
            daemon = Container(host, variables | {"NOTIFY_SOCKET": "/run/notify"}, mounts)
            daemon.start(*service(role)["ExecStart"].split())
            assert manager.recv(64) == b"READY=1"
            return daemon

        start("router")
        node, member, address = (
            start("node"),
            Container(host, mounts=mounts, user="20000:10001"),
            f"unix:{runtime}/node.sock",
        )
        member.run(*engine("store", address))
        assert not Container(host, mounts=mounts, user="20000:20000").succeeds(f"test -e {runtime}/node.sock")
        node.process.terminate()
        assert (manager.recv(64), node.process.wait(60)) == (b"STOPPING=1", 0)
        node = start("node")
        member.run(*engine("load", address))
        report = node.status("--config=/etc/kvrouterd/kvrouterd.toml")
        assert report["routers"][0]["nodes"] == ["127.0.0.1:7410"]
        gateway = start("gateway")
        gateway.run("kvrouterd", "health", "gateway", "--config=/etc/kvrouterd/kvrouterd.toml")
        eventually(lambda: node.status("--config=/etc/kvrouterd/kvrouterd.toml")["gateways"])
        gateway.process.terminate()
        assert (manager.recv(64), gateway.process.wait(60)) == (b"STOPPING=1", 0)
