import json
import subprocess
import sys
from dataclasses import dataclass

import pytest
from click.testing import CliRunner

from kvrouterd.cli.main import cli
from kvrouterd.errors import SettingsError
from kvrouterd.serving.settings.fields import keyed, setting
from kvrouterd.serving.settings.sources import load
from kvrouterd.serving.settings.values import NAME, SIZE
from scripts.generate_references import pages
from tests.support import MIB

FILE = """log_level = "debug"
[router]
node-expiry = "500ms"
[node]
host-pool = "8 GB"
router = ["a:1", "b:2"]
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrouterd.cli.daemons.start_logging", lambda *_: None)

    def run(content, *flags, role="node", **variables):
        path = tmp_path / "k.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        arguments = ["config", "check", role, "--json", "--config", str(path), *flags]
        result = CliRunner().invoke(cli, arguments, env=variables, catch_exceptions=False)
        return {name: row["value"] for name, row in json.loads(result.stdout).items()}

    return run


def test_flags_override_variables_which_override_the_file(check):
    assert check("")["host-pool"] == "1GiB"
    assert check(FILE, KVROUTERD_HOST_POOL="")["host-pool"] == "7812500KiB"
    assert check(FILE, KVROUTERD_HOST_POOL="2Gi")["host-pool"] == "2GiB"
    assert check(FILE, "--host-pool=3GiB", KVROUTERD_HOST_POOL="2Gi")["host-pool"] == "3GiB"
    assert check("checksums = false")["checksums"] == "false"
    assert check("checksums = false", "--checksums")["checksums"] == "true"
    assert check(FILE)["router"] == "a:1,b:2"
    assert check(FILE, "--router=c:3, d:4", "--router=e:5")["router"] == "c:3,d:4,e:5"
    assert check(FILE, role="router").items() >= {"log-level": "debug", "node-expiry": "0.5s"}.items()
    assert check("", "--state-dir=/x")["socket"] == "/x/node.sock"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(check, encoding):
    assert check(FILE.replace("\n", "\r\n").encode(encoding)) == check(FILE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[node]\nhostpool = "1GiB"', r"unknown key \[node\] hostpool .*did you mean host-pool"),
        ('[nodes]\nhost-pool = "1GiB"', "did you mean node"),
        ('[router]\nhost-pool = "1GiB"', r"belongs in \[node\]"),
        ('[router]\nnode-expiry = "soon"', "node-expiry in .*'soon' is not a duration"),
        ("host-pool = 8GiB", "is not TOML.*line 1"),
        ('host-pool = ["1GiB"]', "takes SIZE, not a list"),
        ('host-pool = "1GiB"\nhost_pool = "2GiB"', "given twice"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(check, content, cause):
    with pytest.raises(SettingsError, match=cause):
        check(content)


def test_variables(check):
    with pytest.raises(SettingsError, match="did you mean KVROUTERD_HOST_POOL"):
        check("", KVROUTERD_HOSTPOOL="1GiB")
    with pytest.raises(SettingsError, match="KVROUTERD_INSECURE: 'maybe' is not true or false"):
        check("", KVROUTERD_INSECURE="maybe")
    assert check("", KVROUTERD_ROUTER_PORT="tcp://10.0.0.1:7400")["router"] == ""


def test_a_password_is_not_shown(check):
    assert check('index = "redis://me:secret@db:6379"', role="router")["index"] == "redis://***@db:6379"


def test_keyed_values():
    @dataclass
    class Schema:
        quotas: dict = setting(keyed(NAME, SIZE), None, "")

    assert load(Schema, "node", {}, None)[0].quotas == {}
    assert load(Schema, "node", {"quotas": ["a:0=1MiB,b=2Mi"]}, None)[0].quotas == {"a:0": MIB, "b": 2 * MIB}
    for texts, cause in ((["a"], "not NAME=SIZE"), (["a=1MiB", "a=2MiB"], "given twice")):
        with pytest.raises(SettingsError, match=cause):
            load(Schema, "node", {"quotas": texts}, None)


def test_json_logs(cluster):
    node = cluster.node(MIB, None, "--log-format=json")
    cluster.wait_ready()
    node.stop()
    records = [json.loads(line) for line in node.log.splitlines()]
    assert records[-1].items() >= {"level": "info", "message": "stopping"}.items()


def test_help_lists_every_command_without_importing_torch():
    code = "from kvrouterd.cli.main import *; cli(['-h'], standalone_mode=False)"
    code += "; assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Examples:" in done.stdout
    assert "config" in done.stdout


def test_the_references_are_current():
    for path, text in pages():
        assert path.read_text() == text, "run make references"
