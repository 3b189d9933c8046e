"""Plays the kubelet as it deletes an engine's pod. The daemons are real, and the hooks are the chart's."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.deploy.chart import containers, named, pre_stop, render
from tests.gateway.calls import chat, chat_body, receive, send, start_fleet, text
from tests.gateway.simulated import SimulatedEngine
from tests.support import Engine, command, eventually, restart, summary

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(300)]

SIDECAR = {"node": {"hostPool": "8Mi"}}
HOST_PORT = {"node": {"mode": "daemonset"}, "engine": {"hostPort": 8100}}
_MOUNT_STATE = """
mount -t tmpfs shm /dev/shm; mkdir /dev/shm/kvrouterd
mount --no-canonicalize --bind . /dev/shm/kvrouterd; exec "$@"
"""


class StoppableEngine(SimulatedEngine):
    """After SIGTERM, vLLM still passes its health check, and answers each new request with an abort."""

    is_stopping = False

    async def _generate(self, request, body):
        if self.is_stopping:
            return web.json_response({"choices": [{"finish_reason": "abort"}]})
        return await super()._generate(request, body)


def engine_pod(values):
    return containers(named(render(values), "Deployment", "engine"))


def is_drained(node):
    return node.metric("kvrouterd_drained") == 1


@pytest.fixture
def start():
    """Starts a container's command, with a node's folder as the pod's state volume."""

    def kill_group(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def start(node, arguments):
        process = subprocess.Popen(
            ["unshare", "--mount", "sh", "-ec", _MOUNT_STATE, "sh", *arguments],
            cwd=node.folder,
            env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
            start_new_session=True,
        )
        stack.callback(kill_group, process)
        return process

    with ExitStack() as stack:
        yield start


@pytest.fixture
def busy(cluster):
    """A fleet of two engines. One has a reply under way, and holds the prompt that callers keep sending."""
    with closing(StoppableEngine()) as first, closing(StoppableEngine()) as second:
        engines, prompt = [first, second], text(8000)
        gateway, _, nodes = start_fleet(cluster, engines, events=True)
        first.may_finish.clear(), second.may_finish.clear()
        with closing(send(gateway.listen, "/v1/chat/completions", chat_body(prompt, stream=True))) as stream:
            eventually(lambda: first.received or second.received)
            own = 0 if first.received else 1
            yield SimpleNamespace(
                gateway=gateway,
                prompt=prompt,
                stream=stream,
                engine=engines[own],
                node=nodes[own],
                peer=nodes[1 - own],
            )


@contextmanager
def traffic(busy):
    """Yields the replies so far. Every other prompt is new, so both engines get some."""
    replies, stop = [], threading.Event()

    def keep_asking():
        while not stop.wait(0.02):
            replies.append(chat(busy.gateway, busy.prompt if len(replies) % 2 else text(64)))

    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(keep_asking)
        try:
            eventually(lambda: any(each.route["engine"] == busy.engine.url for each in replies))
            yield replies
        finally:
            stop.set()
            asking.result()


def await_more(replies):
    count = len(replies)
    eventually(lambda: len(replies) > count + 40)


def failures(replies):
    return [each.text for each in replies if each.status != 200 or "abort" in each.text]


@pytest.mark.parametrize(("values", "name"), [(SIDECAR, "node"), (HOST_PORT, "drain")])
def test_deleting_a_pod_fails_no_request(busy, start, connect, values, name):
    pod = engine_pod(values)
    assert pod[name]["restartPolicy"] == "Always"
    sidecar = busy.node.process if name == "node" else start(busy.node, pod[name]["command"])
    with traffic(busy) as replies:
        writer = Engine(connect(busy.node), 4)
        hashes = writer.publish(4)
        sidecar_hook, engine_hook = (start(busy.node, pre_stop(pod[each])) for each in (name, "vllm"))
        assert engine_hook.wait(60) == 0
        busy.engine.is_stopping = True
        await_more(replies)
        busy.engine.may_finish.set()
        assert receive(busy.stream).text.endswith("data: [DONE]\n\n")
        busy.engine.stop()
        assert sidecar_hook.wait(60) == 0
        sidecar.terminate()
        assert sidecar.wait(60) == 0
        await_more(replies)
    assert failures(replies) == []
    if name == "node":
        reader = Engine(connect(busy.peer), 4)
        assert summary(reader.load(hashes)) == (4, "ok") and reader.has_pages_of(writer, 4)
    else:
        busy.engine.is_stopping = False
        busy.engine.start()
        eventually(lambda: chat(busy.gateway, text()).route["engine"] == busy.engine.url)
        assert not is_drained(busy.node)


def test_without_the_hooks_requests_are_aborted(busy):
    with traffic(busy) as replies:
        busy.engine.is_stopping = True
        eventually(lambda: failures(replies))


def test_replacing_a_daemonsets_node_fails_no_request(busy):
    assert "lifecycle" not in containers(named(render(HOST_PORT), "DaemonSet", "node"))["node"]
    with traffic(busy) as replies:
        restart(busy.node, signal_number=signal.SIGTERM)
        await_more(replies)
    busy.engine.may_finish.set()
    assert receive(busy.stream).text.endswith("data: [DONE]\n\n")
    assert failures(replies) == []


def test_a_sidecar_that_is_restarted_after_its_hook_is_back_in_service(busy, start):
    """The kubelet also runs the hook when a liveness probe fails."""
    start(busy.node, pre_stop(engine_pod(SIDECAR)["node"])).wait(60)
    assert is_drained(busy.node)
    restart(busy.node, signal_number=signal.SIGTERM)
    assert not is_drained(busy.node)


def test_the_next_pod_resumes_the_node_of_one_that_was_killed(busy, start):
    drain = engine_pod(HOST_PORT)["drain"]
    assert start(busy.node, pre_stop(drain)).wait(60) == 0
    assert is_drained(busy.node)
    start(busy.node, drain["command"])
    eventually(lambda: not is_drained(busy.node))


def test_a_pod_leaves_an_operators_drain_alone(busy, start):
    drain = engine_pod(HOST_PORT)["drain"]
    assert command("drain", "--no-copy", "--node", busy.node.address).exit_code == 0
    sidecar = start(busy.node, drain["command"])
    assert start(busy.node, pre_stop(drain)).wait(60) == 0
    sidecar.terminate()
    assert sidecar.wait(60) == 0
    assert is_drained(busy.node)


def test_an_engine_that_may_share_its_node_never_drains_it():
    pod = engine_pod({"node": {"mode": "daemonset"}})
    assert list(pod) == ["vllm"] and pre_stop(pod["vllm"])[0] == "sleep"
