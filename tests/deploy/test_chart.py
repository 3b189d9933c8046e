import base64
import json
import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from kvrouterd.cli.cluster import free_address
from kvrouterd.serving.settings.values import duration_s, size_bytes
from kvrouterd_client import __version__
from kvrouterd_client.connectors import vllm
from kvrouterd_client.connectors._core import Settings
from tests.certificates import issue_certificates
from tests.deploy.chart import CHART, containers, environment, named, pre_stop, render, workloads
from tests.deploy.sandbox import Container, check_settings, engine, engine_server, run
from tests.support import eventually

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]

WEIGHTS = {
    "extraVolumes": [{"name": "weights", "persistentVolumeClaim": {"claimName": "weights"}}],
    "extraVolumeMounts": [{"name": "weights", "mountPath": "/weights"}],
}
EXTRAS = {
    "imagePullPolicy": "Never",
    "router": WEIGHTS,
    "gateway": WEIGHTS,
    "node": WEIGHTS,
    "engine": WEIGHTS,
}
VARIANTS = {
    "default": {},
    "daemonset": {"node": {"mode": "daemonset"}},
    "host-port": {"node": {"mode": "daemonset"}, "engine": {"hostPort": 8100}, "ipv6": True},
    "insecure": {
        "auth": {"token": {"enabled": False}},
        "router": {"settings": {"insecure": True}},
        "node": {"settings": {"insecure": True, "engine-events": "tcp://127.0.0.1:6000"}},
    },
    "own-engines": {
        "node": {"mode": "daemonset"},
        "engine": {"enabled": False},
        "networkPolicy": {"enabled": False},
    },
    "mutual-tls": {"auth": {"token": {"enabled": False}, "tlsSecret": "fleet"}, "ipv6": True},
    "rdma": {"rdma": {"enabled": True, "podAnnotations": {"k8s.v1.cni.cncf.io/networks": "rdma"}}},
    "gpu-pool": {"gpu": {"pool": "cuda:0=8GiB", "runtimeClassName": "nvidia"}},
    "gpu-pool-daemonset": {"gpu": {"pool": "cuda:0=8GiB"}, "node": {"mode": "daemonset"}},
    "extras": EXTRAS | {"gpu": {"pool": "cuda:0=8GiB"}},
    "extras-daemonset": EXTRAS
    | {"node": WEIGHTS | {"mode": "daemonset"}, "engine": WEIGHTS | {"hostPort": 8100}},
    "extras-without-secrets": EXTRAS
    | {
        "auth": {"token": {"enabled": False}},
        "router": WEIGHTS | {"settings": {"insecure": True}},
        "node": WEIGHTS | {"settings": {"insecure": True}},
    },
    # `helm upgrade --reuse-values` leaves out the values that the first release did not have.
    "reused-values": {
        "imagePullPolicy": None,
        "networkPolicy": {"engineMonitoring": None},
        "router": dict.fromkeys(WEIGHTS),
        "node": dict.fromkeys(WEIGHTS),
        "engine": dict.fromkeys([*WEIGHTS, "drainSeconds"]),
    },
    "customised": {
        "auth": {"token": {"existingSecret": "ours"}},
        "monitoring": {"operator": True, "dashboard": True, "labels": {"release": "prometheus"}},
        "router": {"settings": {"node-expiry": "5s", "weight-load": 2.5}},
        "gateway": {
            "picker": True,
            "drainSeconds": 300,
            "engineKeySecret": "key",
            "settings": {"max-requests": 64},
        },
        "node": {"settings": {"checksums": False, "router": ["a:1", "b:2"]}, "env": {"UCX_TLS": "tcp"}},
        "engine": {
            "connector": {"tenant": "a"},
            "drainSeconds": 600,
            "args": ["--max-model-len", 4096],
            "env": [{"name": "A", "value": "b"}],
        },
    },
}


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    tls, (etcd, peer, api) = issue_certificates(folder), (free_address() for _ in range(3))
    (folder / "tokens").write_text("test,admin,1,system:masters")
    commands = (
        f"etcd --data-dir {folder}/etcd --listen-client-urls http://{etcd}"
        f" --advertise-client-urls http://{etcd}"
        f" --listen-peer-urls http://{peer}",
        f"kube-apiserver --etcd-servers http://{etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1"
        f" --secure-port {api.partition(':')[2]} --token-auth-file {folder}/tokens"
        " --endpoint-reconciler-type none"
        f" --tls-cert-file {tls['tls_cert']} --tls-private-key-file {tls['tls_key']}"
        f" --service-account-key-file {tls['tls_cert']}"
        f" --service-account-signing-key-file {tls['tls_key']}"
        " --service-account-issuer test --disable-admission-plugins ServiceAccount",
    )
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {
                "name": "test",
                "cluster": {"server": f"https://{api}", "certificate-authority": str(tls["tls_ca"])},
            }
        ],
        "users": [{"name": "test", "user": {"token": "test"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "fleet"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    variables = os.environ | {"KUBECONFIG": str(folder / "config"), "KUBECACHEDIR": str(folder / "cache")}
    with ExitStack() as servers:
        log = servers.enter_context((folder / "log").open("w"))
        for command in commands:
            servers.callback(
                servers.enter_context(subprocess.Popen(command.split(), stdout=log, stderr=log)).kill
            )
        probe = ["kubectl", "get", "--raw=/readyz"]
        eventually(lambda: not subprocess.run(probe, env=variables, capture_output=True).returncode, 120)
        run("kubectl", "create", "-f", "-", env=variables, input=yaml.safe_dump_all(_prerequisites()))
        run("kubectl", "wait", "--for=condition=established", "crd", "--all", env=variables)
        yield variables


def _prerequisites():
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    yield {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "fleet"}}
    yield {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "restricted", "labels": restricted}}
    yield {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": "nvidia"},
        "handler": "nvidia",
    }
    # Only the names of the Prometheus operator's kinds: their fields go unchecked.
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("PodMonitor", "PrometheusRule"):
        yield {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
            "spec": {
                "group": "monitoring.coreos.com",
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }


def refusal(kubeconfig, objects):
    command = [
        "kubectl",
        "create",
        "--dry-run=server",
        "--validate=strict",
        "--warnings-as-errors",
        "-f",
        "-",
    ]
    done = subprocess.run(
        command, input=yaml.safe_dump_all(objects), env=kubeconfig, capture_output=True, text=True
    )
    assert done.stderr or not done.returncode
    return done.stderr


def pods(objects, namespace):
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": each["metadata"]["name"], "namespace": namespace},
            "spec": each["spec"]["template"]["spec"],
        }
        for each in workloads(objects)
    ]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_api_server_and_the_command_line_accept_each_variant(kubeconfig, tmp_path, variant):
    objects = render(VARIANTS[variant])
    assert refusal(kubeconfig, objects + pods(objects, "fleet")) == ""
    if "daemonset" in json.dumps(VARIANTS[variant]):
        assert "violates PodSecurity" in refusal(kubeconfig, pods(objects, "restricted"))
    else:
        assert refusal(kubeconfig, pods(objects, "restricted")) == ""

    issue_certificates(tmp_path)
    (tmp_path / "token").write_text("0123456789abcdef")
    found = {name: each for workload in workloads(objects) for name, each in containers(workload).items()}
    ip, settings = "2001:db8::1" if VARIANTS[variant].get("ipv6") else "192.0.2.1", {}
    assert ("gateway" in found) == (variant not in ("daemonset", "own-engines", "gpu-pool-daemonset"))
    for role in (each for each in ("gateway", "router", "node") if each in found):
        variables = environment(found[role], ip)
        for name, value in variables.items():
            if value.startswith("/run/secrets"):
                assert str(Path(value).parent) in [
                    mount["mountPath"] for mount in found[role]["volumeMounts"]
                ]
                variables[name] = str(tmp_path / Path(value).name)
        settings |= check_settings(*found[role]["args"], environment=variables)
    assert ip in settings["advertise"]
    assert size_bytes(found["node"]["resources"]["limits"]["memory"]) > size_bytes(settings["host-pool"])
    if variant == "customised":
        assert settings.items() >= {"weight-load": "2.5", "checksums": "false", "router": "a:1,b:2"}.items()
        assert (
            settings.items() >= {"picker-listen": "0.0.0.0:9002", "tenant": "a", "max-requests": "64"}.items()
        )
    if variant == "host-port":
        assert settings["engine-url"] == f"http://[{ip}]:{found['vllm']['ports'][0]['hostPort']}"
    if variant == "insecure":
        assert settings["engine-events-bind"] == "false" and "--kv-events-config" not in found["vllm"]["args"]
    elif "gateway" in found:
        arguments = found["vllm"]["args"]
        events = json.loads(arguments[arguments.index("--kv-events-config") + 1])
        assert events["endpoint"] == settings["engine-events"]
        assert (settings["engine-events-bind"] == "true") == events["endpoint"].startswith("tcp://127.0.0.1")
    if "gateway" in found:
        (pod,) = (
            each["spec"]["template"]["spec"] for each in workloads(objects) if "gateway" in containers(each)
        )
        pause_s = int(pre_stop(found["gateway"])[1])
        assert pod["terminationGracePeriodSeconds"] > pause_s + duration_s(settings["drain-timeout"])
    if arguments := found.get("vllm", {}).get("args"):
        transfer = json.loads(arguments[arguments.index("--kv-transfer-config") + 1])
        assert transfer["kv_connector_module_path"] == vllm.__name__
        assert transfer["kv_connector"] in vllm._MODULES
        Settings.parse(transfer["kv_connector_extra_config"])
        drain_s = 600 if variant == "customised" else 60
        assert f"--shutdown-timeout={drain_s}" in arguments
        pod = named(objects, "Deployment", "engine")["spec"]["template"]["spec"]
        assert pod["terminationGracePeriodSeconds"] > int(pre_stop(found["vllm"])[1]) + drain_s
    has_extras = variant.startswith("extras")
    assert {each.get("imagePullPolicy") for each in found.values()} == {"Never" if has_extras else None}
    for name in found.keys() & {"router", "gateway", "node", "vllm"}:
        assert (WEIGHTS["extraVolumeMounts"][0] in (found[name]["volumeMounts"] or ())) == has_extras


@pytest.mark.parametrize("variant", ["default", "extras-daemonset", "customised"])
def test_a_release_installs_upgrades_and_uninstalls(kubeconfig, variant):
    """An upgrade is refused if it changes a field that is fixed, such as a selector."""
    run("helm", "install", "kv", CHART, env=kubeconfig)
    try:
        run("helm", "upgrade", "kv", CHART, "--values=-", input=json.dumps(VARIANTS[variant]), env=kubeconfig)
        listing = ("kubectl", "get", "deployments,daemonsets", "-l=app.kubernetes.io/instance=kv", "-o=json")
        stored = json.loads(run(*listing, env=kubeconfig))["items"]
        assert {name for each in stored for name in containers(each)} == {
            name for each in workloads(render(VARIANTS[variant])) for name in containers(each)
        }
    finally:
        run("helm", "uninstall", "kv", env=kubeconfig)
    assert json.loads(run(*listing, env=kubeconfig))["items"] == []


@pytest.mark.parametrize("mode", ["sidecar", "daemonset"])
def test_prometheus_is_told_of_the_engines_port(mode):
    objects = render({"node": {"mode": mode}})
    assert named(objects, "Service", "engine")["metadata"]["annotations"] == {
        "prometheus.io/scrape": "true",
        "prometheus.io/port": "8000",
    }
    objects = render({"node": {"mode": mode}, "monitoring": {"operator": True}})
    assert not named(objects, "Service", "engine")["metadata"]["annotations"]
    scraped = [
        (name, port["containerPort"])
        for monitor in (each["spec"] for each in objects if each["kind"] == "PodMonitor")
        for workload in workloads(objects)
        if monitor["selector"]["matchLabels"].items()
        <= workload["spec"]["template"]["metadata"]["labels"].items()
        for name, container in containers(workload).items()
        for port in container.get("ports", ())
        if {"port": port["name"]} in monitor["podMetricsEndpoints"]
    ]
    assert sorted(each for each in scraped if each[0] != "gateway") == [
        ("node", 7411),
        ("router", 7401),
        ("vllm", 8000),
    ]
    assert ("gateway", 8080) not in scraped


def test_scraping_the_engines_opens_their_api_only_to_those_named():
    def callers(policy):
        rules = named(render({"networkPolicy": policy}), "NetworkPolicy", "node")["spec"]["ingress"]
        assert all(rule["from"] for rule in rules)
        return [each for rule in rules if 8000 in allowed_ports([rule]) for each in rule["from"]]

    (prometheus,) = (each for each in callers({}) if "namespaceSelector" in each)
    assert prometheus["namespaceSelector"] and prometheus["podSelector"]
    assert not any("namespaceSelector" in each for each in callers({"engineMonitoring": []}))
    ours = {"ipBlock": {"cidr": "192.0.2.0/24"}}
    assert ours in callers({"engineMonitoring": [ours]})


def test_an_upgrade_keeps_the_token(kubeconfig):
    tokens = set()
    for _ in range(2):
        run("helm", "upgrade", "--install", "kept", CHART, env=kubeconfig)
        tokens.add(
            run("kubectl", "get", "secret/kept-kvrouterd-token", "-o=jsonpath={.data.token}", env=kubeconfig)
        )
    assert [len(base64.b64decode(token)) for token in tokens] == [48]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("node.hostPool=8G", "hostPool"),
        ("imagePullPolicy=always", "imagePullPolicy"),
        ("engine.drainSeconds=0", "drainSeconds"),
        ("node.hostpool=8Gi", "hostpool"),
        ("auth.token.enabled=false", "insecure"),
        ("engine.enabled=false", "daemonset"),
        ("gateway.settings.drain-timeout=5m", "drainSeconds"),
    ],
)
def test_bad_values_are_refused(value, cause):
    done = subprocess.run(["helm", "template", "kv", CHART, "--set", value], capture_output=True, text=True)
    assert done.returncode
    assert cause in done.stderr


def test_the_chart_passes_lint_and_names_this_release():
    run("helm", "lint", "--strict", CHART)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_the_default_chart_is_a_working_cluster(network):
    """Plays the kubelet. The pools are smaller than the default, and a script takes vLLM's place."""
    objects, placed = render({"node": {"hostPool": "128Mi"}}), []
    secrets = {each["metadata"]["name"]: each["data"] for each in objects if each["kind"] == "Secret"}
    (headless,) = (each for each in objects if each.get("spec", {}).get("clusterIP") == "None")
    for workload in workloads(objects):
        is_selected = (
            headless["spec"]["selector"].items() <= workload["spec"]["template"]["metadata"]["labels"].items()
        )
        names = [f"{headless['metadata']['name']}.fleet.svc"] * is_selected
        placed += [(workload, network.host(*names)) for _ in range(workload["spec"]["replicas"])]

    started = {"router": [], "node": [], "vllm": [], "gateway": []}
    for workload, host in placed:
        pod = workload["spec"]["template"]["spec"]
        user, volumes = pod["securityContext"], {}
        for volume in pod["volumes"]:
            size_limit = volume.get("emptyDir", {}).get("sizeLimit", "64Mi")
            volumes[volume["name"]] = folder = (
                network.scratch() if "secret" in volume else host.tmpfs(f"size={size_bytes(size_limit)}")
            )
            for key, value in secrets[volume["secret"]["secretName"]].items() if "secret" in volume else ():
                folder.chmod(0o755)
                (folder / key).write_bytes(base64.b64decode(value))
                (folder / key).chmod(volume["secret"]["defaultMode"])
                os.chown(folder / key, 0, user["fsGroup"])
        for name, spec in containers(workload).items():
            mounts = {
                each["mountPath"]: volumes[each["name"]]
                for each in spec["volumeMounts"]
                if each["name"] != "home"
            }
            container = Container(
                host, environment(spec, host.ip), mounts, f"{user['runAsUser']}:{user['runAsGroup']}"
            )
            started[name].append(container)
            if name != "vllm":
                container.start(*network.image.entrypoint, *spec["args"])
                ports = {each["name"]: each["containerPort"] for each in spec["ports"]}
                for probe in (value["httpGet"] for key, value in spec.items() if key.endswith("Probe")):
                    container.get(f"http://{host.ip}:{ports[probe['port']]}{probe['path']}")

    started["vllm"][0].run(*engine("store"))
    started["vllm"][1].run(*engine("load"))
    for router in started["router"]:
        eventually(lambda each=router: len(each.status()["nodes"]) == 2)
    reader = started["node"][1].status()["nodes"][1]
    assert reader["peers"] == [{"address": f"{started['node'][0].host.ip}:7410", "transport": "tcp/eth0"}]
    assert [router["failure"] for router in reader["routers"]] == ["", ""]
    started["node"][1].run("kvrouterd", "doctor")

    (arguments,) = (
        containers(each)["vllm"]["args"] for each in workloads(objects) if "vllm" in containers(each)
    )
    for container in started["vllm"]:
        container.start(*engine_server(*arguments))
    for gateway in started["gateway"]:
        explain = "kvrouterd explain --model deployed --prompt Hi"
        eventually(lambda each=gateway, explain=explain: each.succeeds(f"{explain} | grep 'in its node'"), 60)
        ask = (
            "curl",
            "-fsi",
            "--noproxy",
            "*",
            f"{gateway.host.ip}:8080/v1/completions",
            "-d",
            '{"prompt": "Hi"}',
        )
        assert re.search(
            "x-kvrouterd-route: engine=http://198.18.0.[0-9]+:8000",
            run(*started["router"][0].host.enter, *ask),
        )
    eventually(
        lambda: [each["healthy_engines"] for each in started["router"][0].status()["gateways"]] == [2, 2]
    )

    policies = {
        each["metadata"]["name"]: each["spec"]["ingress"]
        for each in objects
        if each["kind"] == "NetworkPolicy"
    }
    assert {7410, 7411} < open_ports(started["node"][0]) <= allowed_ports(policies["kv-kvrouterd-node"])
    assert (
        {7431, 8080} == open_ports(started["gateway"][0]) <= allowed_ports(policies["kv-kvrouterd-gateway"])
    )

    leaving = started["node"][0]
    leaving.run(*pre_stop(containers(named(objects, "Deployment", "engine"))["node"]))
    assert "kvrouterd_drained 1.0" in leaving.get(f"http://{leaving.host.ip}:7411/metrics")


def allowed_ports(policy):
    return {
        port
        for rule in policy
        for each in rule["ports"]
        for port in range(each["port"], each.get("endPort", each["port"]) + 1)
    }


def open_ports(container):
    addresses = (
        line.split()[3].rpartition(":") for line in run(*container.host.enter, "ss", "-Hltn").splitlines()
    )
    return {int(port) for host, _, port in addresses if host != "127.0.0.1"}
