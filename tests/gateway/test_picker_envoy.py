"""The Endpoint Picker with Envoy's own stubs, and behind Envoy itself. `make test-slow` installs both."""

import json
import re
import socket
import subprocess
from base64 import b64decode
from contextlib import closing
from http.client import IncompleteRead
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvrouterd.cli.cluster import free_address
from tests.gateway.calls import call, chat, chat_body, counted, explain, send, start_fleet, text
from tests.support import eventually

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools/envoy/bin"


@pytest.fixture
def picked(cluster, simulate):
    engines, address = [simulate(), simulate()], free_address()
    gateway, _, _ = start_fleet(cluster, engines, f"--picker-listen={address}")
    return SimpleNamespace(engines=engines, address=address, gateway=gateway)


@pytest.fixture
def envoy(picked):
    listen, config = free_address(), (ROOT / "examples/envoy.yaml").read_text()
    addresses = {
        "8081": listen,
        "9002": picked.address,
        "8000": picked.engines[0].address,
        "8001": picked.engines[1].address,
    }
    config = re.sub(r"(?<=port_value: )\d+", lambda port: addresses[port[0]].partition(":")[2], config)
    flags = "--disable-hot-restart", "--concurrency", "1", "--log-level", "warn"
    with subprocess.Popen([TOOLS / "envoy", "--config-yaml", config, *flags]) as process:

        def listens():
            assert process.poll() is None
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", int(listen.partition(":")[2])))

        try:
            eventually(listens)
            yield SimpleNamespace(listen=listen)
        finally:
            process.kill()


def test_envoys_stubs_read_every_answer(picked):
    def answers(*subset):
        client = Path(__file__).with_name("envoy_stubs_client.py")
        return json.loads(
            subprocess.check_output(
                [TOOLS / "python", "-I", client, picked.address, body, *subset], timeout=60
            )
        )

    def header(answer, part, name):
        settings = answer[part]["response"]["header_mutation"]["set_headers"]
        (setting,) = (each for each in settings if each["header"]["key"] == name)
        assert setting["append_action"] == "OVERWRITE_IF_EXISTS_OR_ADD"
        return b64decode(setting["header"]["raw_value"]).decode()

    def chunk(answer, part):
        streamed = answer[part]["response"]["body_mutation"]["streamed_response"]
        return b64decode(streamed["body"]).decode(), streamed.get("end_of_stream", False)

    body, engine, key = json.dumps(chat_body(text())), picked.engines[1], "x-gateway-destination-endpoint"
    headers, sent, trailers, reply_headers, reply = answers(engine.address)
    assert (
        header(headers, "request_headers", key)
        == headers["dynamic_metadata"]["envoy.lb"][key]
        == engine.address
    )
    assert (chunk(sent, "request_body"), trailers) == ((body, False), {"request_trailers": {}})
    assert header(reply_headers, "response_headers", "x-kvrouterd-route").startswith(f"engine={engine.url};")
    assert chunk(reply, "response_body") == ("reply", True)
    (refusal,) = answers()
    assert refusal["immediate_response"]["status"] == {"code": "ServiceUnavailable"}
    assert b"no_engine" in b64decode(refusal["immediate_response"]["body"])


def test_chats_through_envoy_stay_with_their_prefix(picked, envoy):
    by_url, prompts = {each.url: each for each in picked.engines}, [text() for _ in range(6)]
    homes = [chat(envoy, each).route["engine"] for each in prompts]
    assert set(homes) == set(by_url)
    eventually(lambda: all(explain(picked.gateway, each)["nodes"] for each in prompts))
    for prompt, home in zip(prompts, homes, strict=True):
        private = {"headers": {"x-override-url": "a"}, "bootstrap_host": "a"}
        reply = chat(envoy, prompt, "a", "b", stream=True, padding=text(200_000), **private)
        assert (reply.status, reply.route["engine"], reply.route["reason"]) == (200, home, "node")
        assert reply.text.endswith("data: [DONE]\n\n") and '"cached_tokens": 800' in reply.text
        body, headers = by_url[home].received[-1]
        assert body["messages"][0]["content"] == prompt and len(body["padding"]) == 200_000
        assert "bootstrap_host" not in body and "x-override-url" not in headers
    eventually(lambda: counted(picked.gateway, "requests_total", outcome="ok") == 12)
    assert counted(picked.gateway, "checks_total", check="tokens", outcome="right") == 12
    assert call(envoy, "/v1/models").json["data"][0]["id"] == picked.engines[0].model
    assert call(envoy, "/sleep", {}).json["error"]["code"] == "unknown_route"
    assert chat(envoy, "a", model="other").status == 404

    by_url[homes[0]].faults.add("busy")
    reply = chat(envoy, prompts[0], "a", "c")
    assert reply.status == 200 and reply.route["engine"] == (by_url.keys() - {homes[0]}).pop()


def test_a_caller_that_leaves_envoy_frees_its_engine(picked, envoy):
    for engine in picked.engines:
        engine.may_finish.clear()
    connection = send(envoy.listen, "/v1/chat/completions", chat_body(text(), stream=True))
    response = connection.getresponse()
    assert b"first" in response.read1()
    assert sum(each["requests"] for each in explain(picked.gateway, "a")["engines"]) == 1
    response.close(), connection.close()
    eventually(lambda: counted(picked.gateway, "requests_total", outcome="cancelled") == 1)
    eventually(lambda: sum(each.aborted for each in picked.engines) == 1)
    assert sum(each["requests"] for each in explain(picked.gateway, "a")["engines"]) == 0


def test_a_reply_that_breaks_off_is_not_passed_on_as_whole(picked, envoy):
    for engine in picked.engines:
        engine.faults.add("hang_up_late")
        engine.may_finish.clear()
    with closing(send(envoy.listen, "/v1/chat/completions", chat_body(text(), stream=True))) as connection:
        response = connection.getresponse()
        for engine in picked.engines:
            engine.may_finish.set()
        with pytest.raises(IncompleteRead):
            response.read()
    eventually(lambda: counted(picked.gateway, "requests_total", outcome="cancelled") == 1)
