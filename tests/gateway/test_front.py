"""What callers get from a real gateway, with simulated engines."""

import http.client
import signal
import socket
from contextlib import ExitStack, closing

import pytest

from kvrouterd.errors import StartupError
from kvrouterd.serving.address import Address
from tests.gateway.calls import call, chat, chat_body, counted, problems, receive, send, start_fleet, text
from tests.gateway.simulated import MODEL
from tests.support import eventually

CHAT = "/v1/chat/completions"


def listing(cluster, engines, *flags):
    gateway = cluster.gateway(None, *(f"--engine-url={each.url}" for each in engines), *flags)
    gateway.wait_ready()
    return gateway


def error_of(reply):
    assert reply.json["error"].keys() == {"message", "type", "param", "code"}
    return reply.status, reply.json["error"]["code"]


def test_routes_models_and_bad_requests(cluster, simulate):
    first, second = simulate(), simulate("other")
    gateway = listing(cluster, [first, second], "--max-body=64KiB")
    assert sorted(each["id"] for each in call(gateway, "/v1/models").json["data"]) == [MODEL, "other"]
    assert call(gateway, f"/v1/models/{MODEL}").json["id"] == MODEL
    assert (
        call(gateway, "/v1/completions", {"model": "other", "prompt": [1, 2]}).route["engine"] == second.url
    )
    assert call(gateway, "/v1/embeddings", {"model": MODEL}).json == {"path": "/v1/embeddings"}
    for path in (
        "/sleep",
        "/reset_prefix_cache",
        "/v1/load_lora_adapter",
        "/metrics",
        "/v1/completions/../sleep",
    ):
        assert error_of(call(gateway, path, {})) == (404, "unknown_route")
    assert error_of(call(gateway, CHAT)) == (405, "unknown_route")
    for body in ("", "{", "[]", "[" * 60_000, b"\xff\xfe\xfd"):
        assert error_of(call(gateway, CHAT, body)) == (400, "invalid_json")
    assert error_of(call(gateway, CHAT, {"model": 7})) == (400, "invalid_model")
    missing = chat(gateway, "hi", model="absent")
    assert error_of(missing) == (404, "model_not_found") and f"only {MODEL}, other" in missing.text
    assert error_of(chat(gateway, text(70_000))) == (413, "body_too_large")
    assert error_of(call(gateway, CHAT, iter([b" " * 70_000]))) == (413, "body_too_large")
    first.stop()
    assert error_of(chat(gateway, "hi")) in ((502, "engine_unreachable"), (503, "no_engine"))
    eventually(lambda: error_of(chat(gateway, "hi")) == (503, "no_engine"))


def test_odd_prompts_are_left_to_the_engine(cluster, simulate):
    engine = simulate(tokenize=lambda body: [1] * 40)
    gateway, _, _ = start_fleet(cluster, [engine], probes=0)
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    assert chat(gateway, image).route["fallback"] == "not_text"
    for fields in ({"messages": [1, None]}, {"messages": "hi"}, {"messages": [{}]}, {"cache_salt": "\ud800"}):
        assert chat(gateway, "\ud800", **fields).status == 200
    for prompt in (None, "", [], ["a", "b"], [[1], [2]], [-1] * 40, [1 << 70] * 40, {"a": 1}, [True]):
        assert call(gateway, "/v1/completions", {"prompt": prompt, "user": 5}).status == 200


def test_callers_cannot_name_a_source_or_a_rank(cluster, simulate):
    engine = simulate()
    gateway = listing(cluster, [engine])
    private = dict.fromkeys(
        ("kv_transfer_params", "kv_hints", "custom_params", "bootstrap_host", "routed_dp_rank"), "x"
    )
    headers = dict.fromkeys(
        ("X-data-parallel-rank", "x-sgl-supernode-peer", "x-override-a", "X-Request-Id"), "1"
    )
    chat(gateway, "hi", headers=headers, top_p=0.5, vllm_xargs=private | {"own": 1}, **private)
    body, seen = engine.received[-1]
    assert body == chat_body("hi", top_p=0.5, vllm_xargs={"own": 1})
    assert [name for name in headers if name in seen] == ["X-Request-Id"]
    parts = (("model", MODEL), ("kv_transfer_params", "x"), ('file"; filename="a.wav', "sound"))
    form = "".join(
        f'--b\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n' for name, value in parts
    )
    reply = call(
        gateway,
        "/v1/audio/transcriptions",
        f"{form}--b--\r\n",
        {"content-type": "multipart/form-data; boundary=b"},
    )
    assert reply.json == {"fields": ["file", "model"], "text": "sound"}


@pytest.mark.parametrize("has_key", [False, True])
def test_the_engines_judge_the_callers_key_and_never_the_gateways(cluster, simulate, tmp_path, has_key):
    (tmp_path / "key").write_text("secret\r\n", encoding="utf-8-sig")
    flags = [f"--engine-key-file={tmp_path}/key"] * has_key
    gateway, _, _ = start_fleet(cluster, [simulate(key="secret")], *flags, probes=has_key)
    for headers, status in (
        ({}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Bearer secret"}, 200),
    ):
        assert (
            chat(gateway, "hi", headers=headers).status
            == call(gateway, "/v1/models", None, headers).status
            == status
        )
    eventually(lambda: ("not_probed" in problems(gateway)) != has_key)


@pytest.mark.parametrize(("fault", "cause"), [("busy", "busy"), ("hang_up", "connection")])
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_moves_on_before_its_first_byte(cluster, simulate, fault, cause, stream):
    engines = [simulate(), simulate()]
    gateway, prompt = listing(cluster, engines), text()
    home = chat(gateway, prompt).route["engine"]
    failing, other = sorted(engines, key=lambda each: each.url != home)
    failing.faults.add(fault)
    reply = chat(gateway, prompt, stream=stream)
    assert (reply.status, reply.route["engine"]) == (200, other.url)
    assert counted(gateway, "retries_total", cause=cause) == 1
    other.faults.add(fault)
    assert chat(gateway, prompt, stream=stream).status == (503 if fault == "busy" else 502)


def test_a_reply_that_breaks_off_is_neither_repeated_nor_taken_for_whole(cluster, simulate):
    engines = [simulate(), simulate()]
    gateway = listing(cluster, engines)
    for engine in engines:
        engine.may_finish.clear()
        engine.faults.add("hang_up_late")
    response = send(gateway.listen, CHAT, chat_body("hi", stream=True)).getresponse()
    assert b"first" in response.readline()
    for engine in engines:
        engine.may_finish.set()
    with pytest.raises(http.client.IncompleteRead) as broken:
        response.read()
    assert b"the engine broke off its reply" in broken.value.partial
    assert (
        sum(len(each.received) for each in engines)
        == counted(gateway, "requests_total", outcome="broken")
        == 1
    )


def test_limits_cancels_and_draining(cluster, simulate):
    engine = simulate()
    gateway = listing(cluster, [engine], "--max-requests=2")
    engine.may_start.clear()
    waiting = [send(gateway.listen, CHAT, chat_body("hi", stream=each)) for each in (False, True)]
    eventually(lambda: len(engine.received) == 2)
    assert error_of(chat(gateway, "hi")) == (429, "overloaded")
    for connection in waiting:
        connection.close()
    eventually(lambda: engine.aborted == 2 == counted(gateway, "requests_total", outcome="cancelled"))
    assert counted(gateway, "requests_in_flight") == 0

    last = send(gateway.listen, CHAT, chat_body("hi", stream=True))
    eventually(lambda: len(engine.received) == 3)
    gateway.process.send_signal(signal.SIGTERM)

    def is_refused():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(gateway.listen.rpartition(":")[2])))

    eventually(is_refused)
    assert receive(send(gateway.http, "/readyz", None, method="GET")).status == 503
    engine.may_start.set()
    assert receive(last).text.endswith("[DONE]\n\n") and gateway.process.wait(20) == 0


def test_an_engine_that_answers_with_errors_is_rested(cluster, simulate):
    failing, sound = simulate(), simulate()
    failing.faults.add("error")
    gateway = listing(cluster, [failing, sound])
    assert [chat(gateway, text()).status for _ in range(12)].count(500) == 3
    assert failing.url in problems(gateway)["engine_failing"]
    sound.stop()
    eventually(lambda: chat(gateway, "hi").status == 500)
    assert chat(gateway, "hi").route["cached"] == "0"


def test_stalled_bodies_take_only_their_bytes_and_brackets_are_limited(cluster, simulate):
    gateway = listing(cluster, [simulate()])
    with ExitStack() as stack:
        for _ in range(40):
            stalled = stack.enter_context(socket.create_connection(Address.parse(gateway.listen)))
            stalled.send(
                f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{{\r\n".encode()
            )
        eventually(lambda: counted(gateway, "requests_in_flight") == 40)
        assert chat(gateway, "hi").status == 200
    assert error_of(chat(gateway, "hi", junk=[{}] * 500_000)) == (413, "body_too_large")


def test_a_caller_that_stops_reading_is_cut_off(cluster, simulate):
    engine = simulate()
    engine.faults.add("endless")
    gateway = listing(cluster, [engine], "--engine-timeout=1s")
    with closing(send(gateway.listen, CHAT, chat_body("hi", stream=True))):
        eventually(lambda: counted(gateway, "requests_total", outcome="cancelled") == 1)
    assert counted(gateway, "requests_in_flight") == 0


def test_a_silent_engine_times_out_and_is_not_doubled(cluster, simulate):
    engines = [simulate(), simulate()]
    gateway = listing(cluster, engines, "--engine-timeout=200ms")
    for engine in engines:
        engine.may_start.clear()
    assert error_of(chat(gateway, "hi")) == (504, "engine_timeout")
    eventually(
        lambda: sum(each.aborted for each in engines) == sum(len(each.received) for each in engines) == 1
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "needs --router"),
        (["--engine-url=http://127.0.0.1:1/v1"], "is its root"),
        (["--engine-url=127.0.0.1:1"], "is not a URL"),
        (["--engine-url=http://127.0.0.1:1", "--engine-key-file=/absent"], "No such file"),
    ],
)
def test_bad_flags_get_one_line(cluster, flags, cause):
    with pytest.raises(StartupError, match=cause):
        cluster.gateway(None, *flags).wait_ready()
