"""The image, the compose file and the monitoring that it starts."""

import json
import os
import re
import shutil
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from kvrouterd_client import page_hashes
from tests.deploy.sandbox import ROOT, Container, engine, run
from tests.support import eventually

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]

MONITORING = ROOT / "deploy/helm/kvrouterd/monitoring"


def test_the_alerts_pass_their_tests():
    run("promtool", "check", "rules", MONITORING / "alerts.yaml")
    run("promtool", "test", "rules", Path(__file__).with_name("alerts_test.yaml"))
    tested = Path(__file__).with_name("alerts_test.yaml").read_text()
    for rule in alerts():
        assert rule["alert"] in tested
        assert rule["annotations"]["action"]


def alerts():
    return yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]


def bring_up(network):
    """Plays Compose for every service but Grafana."""
    compose = json.loads(
        run("docker-compose", "config", "--format=json", cwd=ROOT, env=os.environ | {"HOST_POOL": "64MiB"})
    )
    hosts = {name: network.host(name) for name in compose["services"]}
    # A new volume takes its owner from the image's folder.
    os.chown(secrets := network.scratch(), (network.image.layer / "etc/kvrouterd").stat().st_uid, -1)
    services = {}
    for name, service in compose["services"].items():
        mounts = {}
        for each in service["volumes"]:
            if each["type"] == "bind":
                mounts[each["target"]] = Path(each["source"]).resolve(strict=True)
            else:
                options = compose["volumes"][each["source"]].get("driver_opts")
                mounts[each["target"]] = hosts[name].tmpfs(options["o"]) if options else secrets
        mounts |= {target: hosts[name].tmpfs("size=8m") for target in service.get("tmpfs", ())}
        if name == "prometheus":
            mounts["/run/data"] = hosts[name].tmpfs("size=512m")
        services[name] = Container(
            hosts[name], service.get("environment", {}), mounts, "0:0" if name == "prometheus" else None
        )
    services["token"].run(*compose["services"]["token"]["entrypoint"])
    for name in ("router", "node-a", "node-b", "gateway"):
        services[name].start(*network.image.entrypoint, *compose["services"][name]["command"])
    services["prometheus"].start(
        shutil.which("prometheus"),
        "--config.file=/etc/prometheus/prometheus.yml",
        "--storage.tsdb.path=/run/data",
    )
    return services, (secrets / "token").read_text().strip()


def test_the_compose_file_is_a_working_and_monitored_cluster(network):
    services, token = bring_up(network)
    health_check = network.image.settings["HEALTHCHECK"].partition(" CMD ")[2]
    assert not services["token"].succeeds(health_check)
    for name, port in (("router", 7401), ("node-a", 7411), ("node-b", 7411), ("gateway", 7431)):
        services[name].get(f"http://127.0.0.1:{port}/readyz")
        assert services[name].succeeds(health_check)
    services["node-a"].run(*engine("store"))
    services["node-b"].run(*engine("load"))
    assert services["router"].status()["nodes"][1]["peers"] == [
        {"address": "node-a:7410", "transport": "tcp/eth0"}
    ]
    services["gateway"].run(
        "/opt/kvrouterd/bin/python", "-c", "import jinja2; from transformers import AutoTokenizer"
    )
    check_libraries(services["node-b"].process.pid)
    check_standard_tools(services["router"], token)
    for name, port in (("router", 7401), ("node-b", 7411), ("gateway", 7431)):
        run("promtool", "check", "metrics", input=services[name].get(f"http://127.0.0.1:{port}/metrics"))
    check_monitoring(services["prometheus"])


def check_libraries(process_id):
    """The node has the InfiniBand modules, and needs nothing but the C library from its base image."""
    libraries = set(
        re.findall(r"/\S+\.so[.\d]*$", Path(f"/proc/{process_id}/maps").read_text(), re.MULTILINE)
    )
    for name in ("libucp.so", "libuct_ib.so", "libuct_ib_mlx5.so", "libibverbs.so"):
        (path,) = (path for path in libraries if f"/{name}" in path)
        assert path.startswith("/opt/kvrouterd/lib/") and "site-packages" not in path
    foreign = {
        Path(path).name.partition(".")[0] for path in libraries if not path.startswith("/opt/kvrouterd/")
    }
    assert foreign <= {
        "ld-linux-x86-64",
        "ld-linux-aarch64",
        "libc",
        "libm",
        "libdl",
        "libpthread",
        "librt",
        "libutil",
    }


def check_standard_tools(router, token):
    header, enter = f"Authorization: Bearer {token}", router.host.enter
    body = json.dumps({"model": "deployed", "hashes": [each.hex() for each in page_hashes(range(8), 1)]})
    match = run(*enter, "curl", "-fs", "--noproxy", "*", "-H", header, "127.0.0.1:7401/v1/match", "-d", body)
    assert json.loads(match)["fleet_pages"] == 8
    nodes = run(
        *enter,
        "grpcurl",
        "-plaintext",
        "-H",
        header,
        "127.0.0.1:7400",
        "kvrouterd.v1.RouterService/ListNodes",
    )
    assert len(json.loads(nodes)["nodes"]) == 2


def check_monitoring(prometheus):
    def ask(path, **parameters):
        return json.loads(prometheus.get(f"http://127.0.0.1:9090/api/v1/{path}?{urlencode(parameters)}"))[
            "data"
        ]

    def query(expression):
        return ask("query", query=expression)["result"]

    # Rates need two samples from after the transfer.
    eventually(lambda: len(query("count_over_time(kvrouterd_peer_transports[1m]) > 1")) == 1, 60)
    eventually(lambda: len(query("up == 1 and sum_over_time(up[1m]) > 1")) == 4, 60)
    exported = set(ask("label/__name__/values"))
    dashboard = (MONITORING / "dashboard.json").read_text()
    for text in (dashboard, *(rule["expr"] for rule in alerts())):
        assert set() < set(re.findall(r"kvrouterd_\w+", text)) <= exported
    for panel in json.loads(dashboard)["panels"]:
        for target in panel["targets"]:
            expression = re.sub(r"\$(job|instance)", ".+", target["expr"]).replace("$__rate_interval", "1m")
            assert query(expression), f"{panel['title']} is empty"
    eventually(lambda: {rule["health"] for rule in ask("rules")["groups"][0]["rules"]} == {"ok"}, 60)
    assert [each["labels"]["alertname"] for each in ask("alerts")["alerts"]] == [
        "KvrouterdGatewayHasNoEngine"
    ]
