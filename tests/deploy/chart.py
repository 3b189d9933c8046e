"""Renders the chart, and reads its objects as the kubelet does."""

import json
import re

import yaml

from tests.deploy.sandbox import ROOT, run

CHART = ROOT / "deploy/helm/kvrouterd"


def render(values):
    text = run("helm", "template", "kv", CHART, "--namespace=fleet", "--values=-", input=json.dumps(values))
    return [each for each in yaml.safe_load_all(text) if each]


def workloads(objects):
    return [each for each in objects if each["kind"] in ("Deployment", "DaemonSet")]


def containers(workload):
    pod = workload["spec"]["template"]["spec"]
    return {each["name"]: each for each in (*pod.get("initContainers", ()), *pod["containers"])}


def environment(container, ip):
    """As the kubelet makes it."""
    found = {}
    for each in container.get("env", ()):
        if "value" in each:
            found[each["name"]] = re.sub(r"\$\((\w+)\)", lambda name: found[name[1]], each["value"])
        else:
            found[each["name"]] = {"status.podIP": ip, "status.hostIP": ip, "spec.nodeName": "machine"}[
                each["valueFrom"]["fieldRef"]["fieldPath"]
            ]
    return found


def named(objects, kind, suffix):
    (found,) = (
        each
        for each in objects
        if (each["kind"], each["metadata"]["name"]) == (kind, f"kv-kvrouterd-{suffix}")
    )
    return found


def pre_stop(container):
    return container["lifecycle"]["preStop"]["exec"]["command"]
