import hashlib
import json
from dataclasses import dataclass

import pytest

from kvrouterd_client import Result, Status
from kvrouterd_client.connectors import _core_keys as keys
from kvrouterd_client.connectors._core import Settings, Statistics, Tracker
from kvrouterd_client.connectors._core_namespace import Namespace
from tests.support import Engine, frozen, new_hashes, random_bytes, summary

DIGEST = hashlib.sha256(b"page").digest()


def test_keys_convert_both_ways_and_one_way_to_the_router():
    assert keys.from_hex([DIGEST.hex()]) == [DIGEST]
    assert keys.to_offload_key(DIGEST, 258) == DIGEST + b"\0\0\1\2"
    assert keys.from_offload_key(DIGEST + b"\0\0\1\2") == (DIGEST, 258)
    assert keys.to_router([DIGEST], "vllm") == [int(DIGEST.hex(), 16) % 2**64]
    assert keys.to_router([DIGEST], "sglang") == [int(DIGEST.hex()[:16], 16)]
    with pytest.raises(ValueError, match="hexadecimal"):
        keys.from_hex(["xyz"])
    with pytest.raises(ValueError, match="not 4 bytes"):
        keys.from_offload_key(b"1234")


def test_any_hint_becomes_text():
    @dataclass
    class Action:
        payload: dict

    assert json.loads(keys.hint_text({"actions": (Action({"a": 1}),)})) == {
        "actions": [{"payload": {"a": 1}}]
    }
    assert keys.hint_text(None) is None
    assert keys.hint_text(object()) == "not JSON"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adress": "unix:/x"}, "did you mean 'address'"),
        ({"zzz": 1}, "the options are address"),
        ({"revision": 7}, "a string"),
        ({"load_timeout": 0}, "seconds"),
        ({"load_timeout": True}, "seconds"),
        ({"layerwise": "false"}, "true or false"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Settings.parse(options)


def test_settings_skip_the_engines_own_keys():
    parsed = Settings.parse({"module_path": "x", "keep": None, "load_timeout": 2}, ignore=["module_path"])
    assert parsed == Settings(load_timeout=2)


def test_the_revision_follows_the_weights(tmp_path):
    def revision(**options):
        return Namespace.of(Settings(**options), str(tmp_path)).revision

    assert revision() != revision(), "with no weights to read, nothing may be shared"
    (tmp_path / "model.safetensors").write_bytes(bytes(1000))
    first = revision()
    assert revision() == first
    (tmp_path / "model.safetensors").write_bytes(bytes(999) + b"\1")
    assert revision() != first
    assert revision(revision="v2") == "v2"


def test_a_hub_snapshot_is_named_like_its_hub_id(tmp_path):
    snapshot = tmp_path / "models--org--name" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    assert Namespace.of(Settings(), str(snapshot)).model == "org/name@" + "a" * 40


def test_namespaces_keep_pages_apart(fleet, connect):
    client, hashes, layers = connect(fleet.a), new_hashes(2), [random_bytes(2, 64)]
    plain = Namespace(name="m", revision="1")
    ours = plain.with_format(dtype="fp8")

    def register(namespace):
        return namespace.register(client, shard=(0, 1), page_tokens=16, layers=layers)

    assert summary(register(ours).store(hashes, [0, 1])) == (2, "ok")
    assert register(ours.after_update("1")).lookup(hashes).pages == 2
    for other in (plain, plain.with_format(dtype="int8"), ours.after_update(), ours.after_update("2")):
        assert register(other).lookup(hashes).pages == 0


def test_a_tracker_reports_a_request_once_all_its_transfers_end(fleet, connect):
    engine, statistics = Engine(connect(fleet.a), 4), Statistics()
    hashes, loads = engine.publish(4), Tracker("load", statistics)
    loads.add("done", engine.load(hashes))
    loads.add("mixed", engine.load(hashes))
    loads.wait()
    with frozen(fleet.a.process):
        loads.add("mixed", engine.load(hashes, timeout=60))
        assert list(loads.pop_ended()) == ["done"]
        loads.cancel("mixed")
        loads.wait("mixed")
        assert list(map(summary, loads.pop_ended()["mixed"])) == [(4, "ok"), (0, "cancelled")]
    assert not loads
    assert statistics.take() == {"load_ok": 2, "load_cancelled": 1, "load_pages": 8}
    assert statistics.take() == {}
    assert statistics.totals()["load_pages"] == 8


def test_a_repeated_failure_is_logged_once(caplog):
    statistics = Statistics()
    for _ in range(3):
        statistics.record("store", Result(pages=0, status=Status.UNAVAILABLE, detail="no node"))
    assert caplog.messages == ["a kvrouterd store ended as unavailable: no node"]


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json", "modeling_custom.py"])
def test_the_revision_follows_the_files_that_say_how_kv_is_computed(tmp_path, name):
    (tmp_path / "model.safetensors").write_bytes(bytes(1000))
    revisions = set()
    for text in "121":
        (tmp_path / name).write_text(text)
        revisions.add(Namespace.of(Settings(), str(tmp_path)).revision)
    assert len(revisions) == 2
