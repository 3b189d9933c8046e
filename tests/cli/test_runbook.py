"""Runs the runbook's commands in order, on real daemons with a simulated engine.

This test's own values replace the variables and the pool's size, and it stands in for systemctl. The
installer needs a package index, so `make test-deploy` runs it.
"""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.forking import fork_daemon
from tests.gateway.simulated import MODEL, SimulatedEngine
from tests.support import MIB, eventually, pool_pages

RUNBOOK = (Path(__file__).parents[2] / "docs/runbook.md").read_text()
RESTART = "systemctl restart kvrouterd-node\n"


def test_the_runbooks_commands_work(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("kvrouterd.cli.cluster.start_child", fork_daemon)
    (token := tmp_path / "token").write_text(old_token := os.urandom(16).hex())
    (tmp_path / "revision").write_text("1")
    (tmp_path / "system.txt").write_text('You are a "helpful" assistant.\n' * 20)
    requests = ({"timestamp": time_ms, "hash_ids": [1, 2, time_ms]} for time_ms in range(10, 20))
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, requests)))
    (config := tmp_path / "kvrouterd.toml").write_text(
        f'token-file = "{token}"\n[node]\nhost-pool = "8MiB"\n'
    )
    engine = SimulatedEngine()
    router = cluster.router(f"--config={config}")
    node = cluster.node(8 * MIB, router, f"--config={config}", f"--engine-url={engine.url}")
    # From its next start on, the file alone gives its size.
    flag = node._arguments.index("--host-pool")
    del node._arguments[flag : flag + 2]
    peer = cluster.node(8 * MIB, router, f"--config={config}")
    own = {"listen": node.listen, "http": node.http, "router": router.listen, "state-dir": node.folder}
    cluster.wait_ready()
    config.write_text(config.read_text() + "".join(f'{key} = "{value}"\n' for key, value in own.items()))
    variables = {"KVROUTERD_CONFIG": config, "NODE": node.address, "MODEL": MODEL, "ENGINE": engine.url}
    variables |= {"TOKEN_FILE": token, "REVISION_FILE": tmp_path / "revision"}
    setup, *sections = re.split(r"^## ", RUNBOOK, flags=re.MULTILINE)
    assert set(re.findall(r"^(?:export )?(\w+)=", setup, re.MULTILINE)) == {"PATH", *variables}
    environment = os.environ | {name: str(value) for name, value in variables.items()} | {"no_proxy": "*"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"

    def run(section):
        script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
        script = script.replace("64GiB", "16MiB").replace("deploy/install.sh /opt/kvrouterd\n", "")
        output = ""
        for number, part in enumerate(script.split(RESTART)):
            if number:
                node.process.send_signal(signal.SIGTERM), node.process.wait(), node.start(), node.wait_ready()
                eventually(
                    lambda: node.metric("kvrouterd_clients") and router.metric("kvrouterd_router_nodes") == 2
                )
            command = ["bash", "-e", "-o", "pipefail", "-c", part]
            done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, part + done.stdout + done.stderr
            output += done.stdout
        return output

    by_title = {section.partition("\n")[0]: section for section in sections}
    try:
        engine.connect(node)
        assert "pages pinned" in run(by_title.pop("Pin a system prompt"))
        assert (pinned := node.metric("kvrouterd_pinned_pages")) > 0
        assert "TOKENS THAT FIT" in run(by_title.pop("Size a pool"))
        assert node.metric("kvrouterd_pool_capacity_bytes") == 16 * MIB
        run(by_title.pop("Warm a new node"))
        assert pool_pages(peer, "host") == pinned
        assert "back in service" in run(by_title.pop("Drain"))
        assert "refuses" not in run(by_title.pop("Rotate a token")) and old_token not in token.read_text()
        run(by_title.pop("Upgrade"))
        assert node.metric("kvrouterd_pinned_pages") == pinned
        assert f"{pinned:.0f} of {pinned:.0f} pages" in run(by_title.pop("Find why the hit rate is low"))
        run(by_title.pop("Update weights"))
        assert pool_pages(node, "host") == pool_pages(peer, "host") == 0
    finally:
        engine.close()
    assert not by_title
