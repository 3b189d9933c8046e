import json
import shutil
import ssl
import stat
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvrouterd.cli.cluster import free_address
from kvrouterd.errors import SettingsError
from kvrouterd.serving.logs import printable
from kvrouterd.serving.settings.schema import SCHEMAS
from kvrouterd.serving.settings.sources import load
from kvrouterd_client import Credentials, RouterClient
from kvrouterd_client._protocol.generated import (
    control_pb2,
    control_pb2_grpc,
    peer_pb2,
    peer_pb2_grpc,
    proof_pb2_grpc,
    router_pb2,
    router_pb2_grpc,
)
from tests.certificates import issue_certificates
from tests.support import MIB, Engine, eventually, new_hashes, summary

OLD, NEW = "an-old-token-0123456789", "a-new-token-0123456789"


def as_flags(files):
    return [f"--{name.replace('_', '-')}={path}" for name, path in files.items()]


def token_file(path, *tokens):
    path.write_text("".join(f"{token}\r\n" for token in tokens), encoding="utf-8-sig")
    return {"token_file": path}


def match(router, hashes=(), **files):
    with RouterClient(router.listen, timeout=10, credentials=Credentials(**files)) as client:
        return client.match("test", hashes).fleet_pages


def post(url, token=None, tls_ca=None, tls_cert=None, tls_key=None):
    context = ssl.create_default_context(cafile=tls_ca) if tls_ca else None
    if tls_cert:
        context.load_cert_chain(tls_cert, tls_key)
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    body = json.dumps({"model": "test", "hashes": []}).encode()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with opener.open(urllib.request.Request(f"{url}/v1/match", body, headers), timeout=10) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return "no handshake"


def refusal_of_link(node, metadata=()):
    with grpc.insecure_channel(node.listen) as channel, pytest.raises(grpc.RpcError) as refusal:
        next(peer_pb2_grpc.PeerServiceStub(channel).Link(iter([peer_pb2.LinkRequest()]), metadata=metadata))
    return refusal.value


def share(connect, a, b):
    writer, reader = Engine(connect(a), 4), Engine(connect(b), 4)
    hashes = writer.publish(4)
    reader.wait_for(hashes)
    assert summary(reader.load(hashes)) == (4, "ok")
    assert reader.has_pages_of(writer, 4)
    return hashes


def hint(address, hashes):
    return {
        "source_control_endpoint": f"tcp://{address}",
        "block_hashes": [int.from_bytes(each[-8:]) for each in hashes],
    }


def test_a_token_guards_every_call_and_can_be_replaced(cluster, connect, tmp_path):
    fleet, other = token_file(tmp_path / "fleet", OLD), token_file(tmp_path / "other", NEW)
    router = cluster.router(*as_flags(fleet))
    a, b = (cluster.node(MIB, router, *as_flags(fleet)) for _ in "ab")
    outsider = cluster.node(MIB, router, *as_flags(other))
    cluster.wait_ready()
    hashes = share(connect, a, b)
    assert match(router, hashes, **fleet) == 4

    for files in ({}, other):
        with pytest.raises(ConnectionError, match="token is missing or wrong"):
            match(router, **files)
    assert [post(f"http://{router.http}", token) for token in (None, NEW, OLD)] == [401, 401, 200]
    assert refusal_of_link(a).code() == grpc.StatusCode.UNAUTHENTICATED
    assert a.metric("kvrouterd_refused_calls_total", reason="token") == 1
    with grpc.insecure_channel(a.listen) as channel, pytest.raises(grpc.RpcError, match="token is missing"):
        control_pb2_grpc.ControlServiceStub(channel).Clear(control_pb2.ClearRequest())
    assert Engine(connect(outsider), 4).load(hashes, hint=hint(a.listen, hashes)).result().pages == 0
    eventually(lambda: "token is missing or wrong" in outsider.log)

    token_file(tmp_path / "fleet", OLD, NEW)
    assert match(router, hashes, **other) == 4
    token_file(tmp_path / "fleet", comment := "# the fleet's token, since May", f" # {OLD}", NEW)
    offered = OLD, comment, f"# {OLD}", NEW
    assert [post(f"http://{router.http}", token) for token in offered] == [401, 401, 401, 200]
    for broken in ("", "short", comment):
        token_file(tmp_path / "fleet", broken)
        assert [post(f"http://{router.http}", token) for token in (None, broken, NEW)] == [401, 401, 200]
    assert not any(OLD in daemon.log or NEW in daemon.log for daemon in cluster.daemons)


@pytest.mark.parametrize("claims_the_address", [False, True])
def test_a_hinted_stranger_is_told_nothing_even_if_it_relays_the_challenge(
    cluster, connect, tmp_path, claims_the_address
):
    node = cluster.node(MIB, None, *as_flags(token_file(tmp_path / "token", OLD)))
    address, calls = free_address(), []

    class Stranger(grpc.ServerInterceptor):
        def intercept_service(self, continuation, details):
            calls.append((details.method, dict(details.invocation_metadata).get("authorization")))
            return continuation(details)

        def Prove(self, request, _):
            with grpc.insecure_channel(node.listen) as channel:
                answer = proof_pb2_grpc.ProofServiceStub(channel).Prove(request)
            answer.address = address if claims_the_address else answer.address
            calls.append("answered")
            return answer

    server = grpc.server(ThreadPoolExecutor(2), interceptors=[Stranger()])
    proof_pb2_grpc.add_ProofServiceServicer_to_server(Stranger(), server)
    server.add_insecure_port(address)
    server.start()
    try:
        cluster.wait_ready()
        engine, hashes = Engine(connect(node), 4), new_hashes(4)

        def is_refused_in_time():
            assert summary(engine.load(hashes, hint=hint(address, hashes))) == (0, "miss")
            return "answered" in calls

        eventually(is_refused_in_time)
    finally:
        server.stop(None).wait()
    assert set(calls) == {("/kvrouterd.v1.ProofService/Prove", None), "answered"}


def test_mutual_tls_guards_every_call_and_certificates_are_reloaded(cluster, connect, tmp_path):
    fleet, renewed, https = (
        issue_certificates(tmp_path / "fleet"),
        issue_certificates(tmp_path / "renewed"),
        free_address(),
    )
    router = cluster.router(*as_flags(fleet), "--https", https)
    a, b = (cluster.node(MIB, router, *as_flags(fleet)) for _ in "ab")
    cluster.wait_ready()
    hashes = share(connect, a, b)
    assert match(router, hashes, **fleet) == 4
    assert post(f"https://{https}", **fleet) == 200
    assert post(f"http://{router.http}") == 403
    assert refusal_of_link(a).code() == grpc.StatusCode.UNAVAILABLE

    def is_refused(files):
        with pytest.raises(ConnectionError):
            match(router, **files)
        return post(f"https://{https}", **files) == "no handshake"

    assert is_refused({"tls_ca": fleet["tls_ca"]})
    assert is_refused(renewed | {"tls_ca": fleet["tls_ca"]})
    with pytest.raises(ConnectionError):
        match(router, **fleet, tls_name="another")

    earlier = {name: shutil.copy(path, tmp_path) for name, path in fleet.items()}
    with RouterClient(router.listen, timeout=10, credentials=Credentials(**fleet)) as gateway:
        shutil.copy(renewed["tls_cert"], fleet["tls_cert"])
        assert match(router, hashes, **earlier) == 4, "half a renewal must change nothing"
        for name in fleet:
            shutil.copy(renewed[name], fleet[name])
        assert match(router, hashes, **renewed) == 4
        assert post(f"https://{https}", **renewed) == 200
        assert is_refused(earlier | {"tls_ca": renewed["tls_ca"]})
        share(connect, b, a)
        assert gateway.match("test", hashes).fleet_pages == 4


def test_tls_with_a_token_in_place_of_client_certificates(cluster, tmp_path):
    tls, token, https = issue_certificates(tmp_path), token_file(tmp_path / "token", OLD), free_address()
    router = cluster.router(*as_flags(tls | token), "--no-mutual-tls", "--https", https)
    cluster.wait_ready()
    assert match(router, tls_ca=tls["tls_ca"], **token) == 0
    with pytest.raises(ConnectionError, match="token is missing"):
        match(router, tls_ca=tls["tls_ca"])
    assert [post(f"https://{https}", each, tls["tls_ca"]) for each in (None, OLD)] == [401, 200]


TLS = {"tls_ca": "a", "tls_cert": "b", "tls_key": "c"}


@pytest.mark.parametrize(
    ("role", "flags", "cause"),
    [
        ("router", {"listen": "[::]:1"}, "--listen .* no authentication"),
        ("router", {"http": "0.0.0.0:1"}, "--http .* no authentication"),
        ("router", {"https": "0.0.0.0:1", "mutual_tls": "no", **TLS}, "--https .* no authentication"),
        ("node", {"listen": "192.0.2.1:1", "mutual_tls": "no", **TLS}, "no authentication"),
        ("node", {"tls_ca": "a"}, "TLS needs all of"),
        ("node", {"listen": "192.0.2.1:1", **TLS}, None),
        ("node", {"listen": "192.0.2.1:1", "token_file": "a"}, None),
        ("node", {"listen": "192.0.2.1:1", "insecure": "yes"}, None),
        ("node", {"http": "0.0.0.0:1"}, None),
    ],
)
def test_what_may_be_served_beyond_loopback(role, flags, cause):
    flags = {name: [value] for name, value in flags.items()}
    if cause:
        with pytest.raises(SettingsError, match=cause):
            load(SCHEMAS[role], role, flags, None)
    else:
        assert load(SCHEMAS[role], role, flags, None)


def test_unusable_files_are_named(tmp_path):
    tls = issue_certificates(tmp_path)
    for files, cause in (
        ({"token_file": tmp_path / "absent"}, "absent: No such file"),
        (token_file(tmp_path / "token", "short"), "token: a token is a line of 16"),
        (tls | {"tls_key": tmp_path / "ca.key"}, "ca.key.*mismatch"),
        ({"tls_ca": tmp_path / "token"}, "token: .*no certificate"),
    ):
        with pytest.raises(ValueError, match=cause):
            Credentials(**files)


def test_another_protocol_version_is_named_and_file_modes_are_as_asked(cluster):
    router = cluster.router()
    node = cluster.node(MIB, router, "--file-mode=660")
    cluster.wait_ready()
    newer = [("kvrouterd-protocol", "2")]
    assert "version 2 is not supported" in refusal_of_link(node, newer).details()
    with (
        grpc.insecure_channel(router.listen) as channel,
        pytest.raises(grpc.RpcError, match="speaks version 1"),
    ):
        router_pb2_grpc.RouterServiceStub(channel).ListNodes(router_pb2.ListNodesRequest(), metadata=newer)
    for name in ("host.pool", "node.sock", "signal.sock"):
        assert stat.S_IMODE((node.folder / name).stat().st_mode) & 0o666 == 0o660
    node.stop()
    cluster.node(MIB, None, "--state-dir", str(node.folder)).wait_ready()
    assert stat.S_IMODE((node.folder / "host.pool").stat().st_mode) == 0o600


def test_a_name_cannot_start_a_line_of_the_log():
    assert printable("modèle\n\x1b[2J") == "modèle\\n\\x1b[2J"
