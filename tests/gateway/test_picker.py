"""The Endpoint Picker, with a test in Envoy's place. test_picker_envoy.py has the real one."""

import json
import queue
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrouterd.cli.cluster import free_address
from kvrouterd.gateway.envoy import SERVICE
from kvrouterd_client._protocol.generated.picker_pb2 import PickerAnswer, PickerEvent
from tests.certificates import issue_certificates
from tests.gateway.calls import chat, chat_body, counted, explain, receive, send, start_fleet, text
from tests.support import eventually

CHAT = "/v1/chat/completions"
DESTINATION = "x-gateway-destination-endpoint"


def header_list(headers):
    return {"headers": [{"key": name, "raw_value": value.encode()} for name, value in headers.items()]}


def changed(changes):
    return {each.header.key: each.header.raw_value.decode() for each in changes.set_headers}


class Exchange:
    """Sends a request, and holds the answer: `refusal`, or else `endpoints`, `headers` and `body`."""

    def __init__(self, channel, body, path=CHAT, headers=None, subset=None, trailers=False, **first):
        self._events = queue.SimpleQueue()
        process = channel.stream_stream(
            f"/{SERVICE}/Process", PickerEvent.SerializeToString, PickerAnswer.FromString
        )
        self.call = process(iter(self._events.get, None), timeout=30)
        self.call.add_done_callback(lambda _: self._events.put(None))
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        self.headers = {":method": "POST" if data else "GET", ":path": path} | (headers or {})
        hint = {} if subset is None else {"envoy.lb.subset_hint": {f"{DESTINATION}-subset": subset}}
        self.tell(
            hint, request_headers={"list": header_list(self.headers), "end_of_stream": not data}, **first
        )
        if data:
            self.tell(request_body={"body": data[:100]})
            self.tell(request_body={"body": data[100:], "end_of_stream": not trailers})
        if trailers:
            self.tell(request_trailers={})
        answer = next(self.call)
        self.refusal = None
        if answer.HasField("immediate_response"):
            self.refusal = (
                answer.immediate_response.status.code,
                json.loads(answer.immediate_response.body)["error"]["code"],
            )
            return
        changes = answer.request_headers.response.header_mutation
        self.headers = {
            name: value for name, value in self.headers.items() if name not in changes.remove_headers
        }
        self.headers |= changed(changes)
        assert self.headers[DESTINATION] == answer.dynamic_metadata["envoy.lb"][DESTINATION]
        self.endpoints = self.headers[DESTINATION].split(",")
        self.body = b""
        while data and not (answer := next(self.call)).HasField("request_trailers"):
            chunk = answer.request_body.response.body_mutation.streamed_response
            assert len(chunk.body) <= 62_000 and not (trailers and chunk.end_of_stream)
            self.body += chunk.body
            if chunk.end_of_stream:
                break

    def tell(self, metadata=None, **part):
        event = PickerEvent(**part)
        for namespace, values in (metadata or {}).items():
            event.metadata_context.filter_metadata[namespace].update(values)
        self._events.put(event)

    def finish(self, endpoint=None):
        """Calls the engine, passes its reply through the picker, and returns the route's header."""
        endpoint = endpoint or self.endpoints[0]
        headers = {name: value for name, value in self.headers.items() if name[0] != ":"}
        reply = receive(send(endpoint, self.headers[":path"], self.body, headers, self.headers[":method"]))
        served = {"envoy.lb": {f"{DESTINATION}-served": endpoint}}
        self.tell(served, response_headers={"list": header_list({":status": str(reply.status)})})
        route = changed(next(self.call).response_headers.response.header_mutation)["x-kvrouterd-route"]
        for piece, is_last in ((reply.text[:-30], False), (reply.text[-30:], True)):
            self.tell(response_body={"body": piece.encode(), "end_of_stream": is_last})
            chunk = next(self.call).response_body.response.body_mutation.streamed_response
            assert (chunk.body.decode(), chunk.end_of_stream) == (piece, is_last)
        assert list(self.call) == []
        return dict(each.split("=", 1) for each in route.split("; "))


@pytest.fixture
def start(cluster):
    with ExitStack() as stack:

        def start(engines, *flags, **options):
            address = free_address()
            gateway, _, nodes = start_fleet(cluster, engines, f"--picker-listen={address}", *flags, **options)
            return gateway, stack.enter_context(grpc.insecure_channel(address)), nodes

        yield start


def test_later_turns_follow_their_prefix_within_the_subset(start, simulate):
    engines = [simulate(), simulate()]
    gateway, channel, nodes = start(engines)
    prompt = text()
    first = Exchange(channel, chat_body(prompt, stream=True))
    assert sorted(first.endpoints) == sorted(each.address for each in engines)
    home, other = first.endpoints
    assert first.finish()["engine"] == f"http://{home}"
    eventually(lambda: explain(gateway, prompt)["nodes"])
    later = Exchange(channel, chat_body(prompt, "a", "b"), trailers=True)
    assert later.endpoints == [home, other]
    assert later.finish()["reason"] == "node"

    away = Exchange(channel, chat_body(prompt, "a", "c"), subset=[other, "127.0.0.1:1"])
    assert away.endpoints == [other]
    home_node = nodes[[each.address for each in engines].index(home)]
    assert home_node.listen in json.dumps(json.loads(away.body)["kv_transfer_params"]["kv_hints"])
    assert away.finish()["reason"] == "peer"
    for subset in ([], ["127.0.0.1:1"]):
        assert Exchange(channel, chat_body(prompt), subset=subset).refusal == (503, "no_engine")

    retried = Exchange(channel, chat_body(text()))
    assert retried.finish(retried.endpoints[1])["engine"] == f"http://{retried.endpoints[1]}"
    assert [each["requests"] for each in explain(gateway, prompt)["engines"]] == [0, 0]
    assert counted(gateway, "requests_total", outcome="ok") == counted(gateway, "routed_total") == 4
    assert counted(gateway, "checks_total", check="tokens", outcome="right") == 4
    assert prompt not in gateway.log


def test_callers_say_no_more_than_through_the_proxy(start, simulate):
    _, channel, _ = start([simulate(ranks=2)], "--max-body=256KiB", probes=2)
    headers = {"authorization": "Bearer k", "x-envoy-attempt-count": "1", "x-override-url": "a"}
    headers |= {DESTINATION: "127.0.0.1:1", "x-data-parallel-rank": "9"}
    body = chat_body(text(), padding=text(130_000))
    exchange = Exchange(
        channel, body | {"kv_transfer_params": {"a": 1}, "bootstrap_host": "a"}, f"{CHAT}?a=b", headers
    )
    assert json.loads(exchange.body) == body
    assert exchange.headers.pop("x-data-parallel-rank") in ("0", "1")
    assert exchange.headers == {
        ":method": "POST",
        ":path": CHAT,
        "authorization": "Bearer k",
        "x-envoy-attempt-count": "1",
        "content-type": "application/json",
        "content-length": str(len(exchange.body)),
        DESTINATION: exchange.endpoints[0],
    }
    assert exchange.endpoints != ["127.0.0.1:1"] and len(exchange.endpoints) == 1
    assert Exchange(channel, b"", "/v1/models").finish()["reason"] == "load"
    buffered = {"request_body_mode": 2, "response_body_mode": 4}
    for arguments, options, refusal in (
        (({}, "/sleep"), {}, (404, "unknown_route")),
        (({}, "/v1/audio/transcriptions"), {}, (404, "unknown_route")),
        ((b"",), {}, (405, "unknown_route")),
        ((b"{",), {}, (400, "invalid_json")),
        ((chat_body("a", model="other"),), {}, (404, "model_not_found")),
        ((chat_body(text(300_000)),), {}, (413, "body_too_large")),
        ((chat_body("a"),), {"protocol_config": buffered}, (500, "wrong_processing_mode")),
    ):
        assert Exchange(channel, *arguments, **options).refusal == refusal


def test_a_request_holds_its_place_until_it_ends_and_is_drained(start, simulate):
    gateway, channel, _ = start([simulate()], "--max-requests=1")
    held = Exchange(channel, chat_body(text()))
    assert explain(gateway, "a")["engines"][0]["requests"] == 1
    assert Exchange(channel, chat_body("a")).refusal == (429, "overloaded")
    assert chat(gateway, "a").status == 429
    held.call.cancel()
    eventually(lambda: counted(gateway, "requests_total", outcome="cancelled") == 1)
    assert explain(gateway, "a")["engines"][0]["requests"] == 0

    last = Exchange(channel, chat_body(text()))
    gateway.process.terminate()
    eventually(lambda: "stopping" in gateway.log)
    assert last.finish()["reason"] == "load"
    assert gateway.process.wait(20) == 0


def test_a_prefill_engine_is_called_by_the_gateway_and_silence_is_bounded(start, simulate):
    prefill, decode = simulate(), simulate()
    prefill.faults.add("handoff")
    decode.url = decode.url.replace("127.0.0.1", "localhost")
    _, channel, _ = start([prefill, decode], f"--prefill-url={prefill.url}", "--engine-timeout=2s")
    silent = Exchange(channel, chat_body("a"))
    exchange = Exchange(channel, chat_body(text()), subset=[decode.address])
    assert exchange.endpoints == [decode.address]
    assert json.loads(exchange.body)["kv_transfer_params"] == {"ticket": 7}
    assert exchange.finish()["prefill"] == prefill.url
    assert next(silent.call).immediate_response.status.code == 504


def test_it_has_the_fleets_tls_and_asks_for_no_credentials(cluster, tmp_path):
    (token := tmp_path / "token").write_text("0123456789abcdef")
    files, address = issue_certificates(tmp_path), free_address()
    tls = [f"--{name.replace('_', '-')}={path}" for name, path in files.items()]
    cluster.gateway(
        None, f"--router={free_address()}", f"--picker-listen={address}", f"--token-file={token}", *tls
    ).wait_ready()
    with open(files["tls_ca"], "rb") as authority:
        credentials = grpc.ssl_channel_credentials(authority.read())
    with grpc.secure_channel(
        address, credentials, [("grpc.ssl_target_name_override", "kvrouterd")]
    ) as channel:
        for service in ("", SERVICE):
            answer = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=service), timeout=20
            )
            assert answer.status == answer.SERVING
        assert Exchange(channel, chat_body("a")).refusal == (503, "no_engine")
