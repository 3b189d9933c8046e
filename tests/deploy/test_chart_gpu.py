from pathlib import Path

import pytest

from tests.deploy.chart import containers, environment, named, render
from tests.deploy.sandbox import Container

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]

POOL = {"pool": "cuda:0=8GiB"}


def engine_pod(values):
    return containers(named(render(values), "Deployment", "engine"))


@pytest.mark.parametrize(
    "values",
    [
        {"gpu": POOL | {"count": 2}},
        {"gpu": POOL, "engine": {"resources": {"limits": {"nvidia.com/gpu": 2}}}},
        {"gpu": POOL | {"count": 0}, "engine": {"resources": {"limits": {"nvidia.com/gpu": "2"}}}},
    ],
)
def test_the_first_container_asks_for_the_same_gpus_as_the_engine(values):
    """The kubelet passes on the devices of an init container only if it is not a sidecar."""
    pod = engine_pod(values)
    assert list(pod) == ["find-gpus", "node", "vllm"]
    assert "restartPolicy" not in pod["find-gpus"]
    assert [int(each["resources"]["limits"].get("nvidia.com/gpu", 0)) for each in pod.values()] == [2, 0, 2]
    assert "NVIDIA_VISIBLE_DEVICES" not in environment(pod["find-gpus"], "192.0.2.1")


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"gpu": {"pool": "cpu=1GiB"}},
        {"gpu": POOL | {"count": 0}},
        {"gpu": POOL, "node": {"env": {"CUDA_VISIBLE_DEVICES": "3"}}},
    ],
)
def test_a_node_is_left_alone_if_there_are_no_gpus_to_find(values):
    pod = engine_pod(values)
    assert list(pod) == ["node", "vllm"] and "command" not in pod["node"]


def test_the_node_counts_only_the_pods_gpus(network):
    """A script takes nvidia-smi's place, and the node starts without its pool, so this needs no GPU."""
    insecure = {"settings": {"insecure": True}}
    values = {"auth": {"token": {"enabled": False}}, "router": insecure, "gpu": POOL | {"count": 2}}
    pod = engine_pod(values | {"node": insecure | {"hostPool": "8Mi"}})
    host, tools = network.host(), network.scratch()
    tools.chmod(0o755)
    volumes = {"state": host.tmpfs("size=80m"), "node-tmp": host.tmpfs("size=8m")}

    def container(name):
        variables = environment(pod[name], host.ip)
        variables.pop("KVROUTERD_GPU_POOL", None)
        variables["PATH"] = f"/run/tools:{network.image.environment['PATH']}"
        mounts = {each["mountPath"]: volumes[each["name"]] for each in pod[name]["volumeMounts"]}
        return Container(host, variables, mounts | {"/run/tools": tools})

    with pytest.raises(AssertionError, match="nvidia-smi: not found"):
        container("find-gpus").run(*pod["find-gpus"]["command"])
    (tools / "nvidia-smi").write_text("#!/bin/sh\necho GPU-third; echo GPU-sixth\n")
    (tools / "nvidia-smi").chmod(0o755)
    container("find-gpus").run(*pod["find-gpus"]["command"])
    node = container("node").start(*pod["node"]["command"], *pod["node"]["args"])
    node.get(f"http://{host.ip}:7411/readyz")
    variables = Path(f"/proc/{node.process.pid}/environ").read_text().split("\0")
    assert {"NVIDIA_VISIBLE_DEVICES=all", "CUDA_VISIBLE_DEVICES=GPU-third,GPU-sixth"} <= set(variables)
    node.process.terminate()
    assert node.process.wait(60) == 0
