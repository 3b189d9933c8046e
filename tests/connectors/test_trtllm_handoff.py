"""Prefill to decode with a draft, through real nodes. The engine is a stand-in."""

import itertools
import multiprocessing
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.connectors.trtllm_engine import BUFFER_BYTES, new_tokens
from tests.connectors.trtllm_interface import (
    EXECUTOR_UTILS,
    KvCacheConnectorWorker,
    create_kv_cache_transceiver,
    install_stand_ins,
)
from tests.connectors.trtllm_server import Server, serve_ranks
from tests.support import eventually, frozen, moved

RANKS = 3
LAYER_BYTES = 2 * BUFFER_BYTES
RECORD_BYTES = 32 << 10


class Ranks:
    """Makes a call on every rank of a server at once. `on={rank: options}` adds options on single ranks."""

    def __init__(self, connections, role, nodes, on=None, **options):
        self._connections, self._role = connections, role
        on = {rank: {"address": node.address, **(on or {}).get(rank, {})} for rank, node in enumerate(nodes)}
        self("start", on=on, **options)

    def __call__(self, method, *arguments, on=None, only=range(RANKS), **options):
        for rank in only:
            self._connections[rank].send((self._role, method, arguments, options | (on or {}).get(rank, {})))
        return [self._connections[rank].recv() for rank in only]


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """A connection to each rank's process."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = zip(*(context.Pipe() for _ in range(RANKS)), strict=True)
    parent = context.Process(
        target=serve_ranks, args=(list(theirs), tmp_path_factory.mktemp("ranks") / "file")
    )
    parent.start()
    for connection in theirs:
        connection.close()
    yield ours
    for connection in ours:
        connection.close()
    parent.join()


@pytest.fixture
def pair(processes, fleet):
    """Starts a context server on nodes a and b, and a generation server on node c."""
    servers = []

    def pair(on_decode=None, **options):
        servers.append(Ranks(processes, "prefill", [fleet.a, fleet.a, fleet.b], **options))
        servers.append(Ranks(processes, "decode", [fleet.c] * RANKS, on_decode, **options))
        return servers

    yield pair
    eventually(lambda: offered(fleet) == 0)
    for server in servers:
        assert server("is_idle") == [True] * RANKS
        server("close")


@pytest.fixture
def single(monkeypatch):
    """Starts a server of one rank in this process."""
    install_stand_ins(monkeypatch.setitem)
    with ExitStack() as stack:

        def single(node, role, **options):
            stack.callback((server := Server(node.address, role, **options)).close)
            return server

        yield single
    assert EXECUTOR_UTILS.create_kv_cache_transceiver is create_kv_cache_transceiver


def offered(fleet):
    return sum(node.metric("kvrouterd_offered_pages") for node in (fleet.a, fleet.b))


def same(outcomes):
    assert outcomes == outcomes[:1] * RANKS
    return outcomes[0]


def whole(tokens, length=None):
    return True, {"valid_length": length or len(tokens), "position": len(tokens)}


def test_target_and_draft_arrive_on_every_rank(pair):
    (prefill, decode), tokens = pair(draft={"window": 12}), new_tokens(5)
    decode("receive", 8, tokens, same(prefill("prefill", 7, tokens)))
    assert same(decode("decode", 8)) == whole(tokens, 12)


def test_one_rank_that_rejects_the_history_fails_the_request_on_all(pair, fleet):
    (prefill, decode), tokens = pair(draft={}, on_decode={1: {"draft": {"dtype": "fp8"}}}), new_tokens(3)
    decode("receive", 1, tokens, same(prefill("prefill", 1, tokens)))
    assert same(decode("decode", 1)) == "rank 1: invalid: another draft storage"


def test_a_rank_without_a_draft_page_fails_that_request_alone(pair, fleet):
    (prefill, decode), bad, good = pair(draft={}), new_tokens(3), new_tokens(4)
    responses = same(prefill("prefill", 1, bad)), same(prefill("prefill", 2, good))
    assert offered(fleet) > 0
    decode("receive", 1, bad, responses[0], on={2: {"lose_draft_page": True}})
    decode("receive", 2, good, responses[1])
    assert same(decode("decode", 1)).startswith("rank 2: invalid: got 4 pages but 2 slots")
    assert same(decode("decode", 2)) == whole(good)


def test_a_short_history_on_one_prefill_rank_fails_the_request_on_all(pair):
    prefill, _ = pair(draft={})
    error = same(prefill("prefill", 1, new_tokens(3), on={1: {"history": {"valid_length": 20}}}))
    assert error.startswith("rank 1: invalid: the draft's history has 20 tokens up to position 27")


def test_ranks_whose_valid_histories_differ_do_not_go_on(pair):
    (prefill, decode), tokens = pair(draft={"positions": 16}), new_tokens(3)
    response = same(
        prefill("prefill", 1, tokens, history={"valid_length": 16}, on={0: {"history": {"valid_length": 0}}})
    )
    decode("receive", 1, tokens, response)
    assert same(decode("decode", 1)) == "the ranks differ in the draft's history"


def test_a_cancel_on_one_rank_ends_the_request_on_the_others(pair):
    (prefill, decode), tokens = pair(draft={}), new_tokens(3)
    response = same(prefill("prefill", 1, tokens))
    decode("receive", 1, tokens, response)
    assert same(decode("decode", 1)) == whole(tokens)
    decode("receive", 2, tokens, response | {"ctx_request_id": 2})
    assert same(decode("poll")) == ([], [], [])
    decode("cancel", 2, only=[1])
    assert decode("poll") == [([], [2], []), ([], [], []), ([], [2], [])]
    assert decode("finish", 2, only=[0, 2]) == ["rank 1: the request was cancelled"] * 2


@pytest.mark.parametrize(
    ("options", "moved_layers", "history"),
    [
        ({}, 4 * 3, None),
        ({"mode": "NGRAM"}, 4 * 3, None),
        ({"mode": "EAGLE3_ONE_MODEL", "groups": [(None, (0, 1, 2, 3))]}, 4 * 4, None),
        ({"draft": {}}, 4 * 5, {"valid_length": 27, "position": 27}),
        (
            {"draft": {"window": 4}, "groups": [(10, (0, 2)), (None, (1,))]},
            4 + 4 + 4,
            {"valid_length": 4, "position": 27},
        ),
    ],
    ids=["no draft", "n-grams", "shared draft", "standalone draft", "windows"],
)
def test_a_handoff_moves_the_live_pages_of_every_group(single, fleet, options, moved_layers, history):
    prefill, decode, tokens = (
        single(fleet.a, "prefill", **options),
        single(fleet.b, "decode", **options),
        new_tokens(3),
    )
    before = moved(fleet.a, "source_write")
    decode.receive(1, tokens, prefill.prefill(1, tokens), sync=True)
    assert decode.decode(1) == (True, history)
    eventually(lambda: moved(fleet.a, "source_write") - before == moved_layers * LAYER_BYTES + RECORD_BYTES)
    eventually(lambda: offered(fleet) == 0)
    # Only a context server whose draft the tokens can name also reuses prefixes.
    assert decode.worker.capacity_only
    assert prefill.worker.capacity_only == ("draft" in options or options == {"mode": "NGRAM"})


def test_pages_that_the_decoder_reuses_are_not_written(single, fleet):
    prefill, decode = single(fleet.a, "prefill", draft={}), single(fleet.b, "decode", draft={})
    tokens = new_tokens(4)
    decode.receive(1, tokens, prefill.prefill(1, tokens), reused_pages=2)
    assert decode.decode(1) == whole(tokens)


def test_two_context_servers_may_use_one_request_id(single, fleet):
    decode, prompts = single(fleet.b, "decode"), [new_tokens(2), new_tokens(2)]
    responses = [single(fleet.a, "prefill").prefill(1, tokens) for tokens in prompts]
    for request_id, (tokens, response) in enumerate(zip(prompts, responses, strict=True)):
        decode.receive(request_id, tokens, response)
        assert decode.decode(request_id) == (True, None)


def test_what_does_not_fit_fails_and_is_withdrawn(single, fleet, tmp_path):
    def error(decode, tokens):
        # A withdrawal looks twice, and could end a later offer with the same id.
        decode.receive(1, tokens, prefill.prefill(next(request_ids), prompt))
        outcome = decode.decode(1)
        eventually(lambda: offered(fleet) == 0)
        assert decode.is_idle()
        return outcome

    request_ids = itertools.count()
    (weights := tmp_path / "model.safetensors").write_bytes(b"first")
    drafting = {"draft": {}, "draft_model": str(tmp_path)}
    prefill, prompt = single(fleet.a, "prefill", **drafting), new_tokens(3)
    assert "another prompt" in error(single(fleet.b, "decode", **drafting), new_tokens(3))
    assert "does not fit" in error(single(fleet.b, "decode"), prompt)
    weights.write_bytes(b"second")
    assert "kv_format" in error(single(fleet.b, "decode", **drafting), prompt)


def test_a_request_from_another_transceiver_fails_at_once(single, fleet):
    decode = single(fleet.b, "decode")
    decode.receive(1, new_tokens(1), {"ctx_request_id": 1, "ctx_info_endpoint": "tcp://127.0.0.1:1"})
    assert decode.poll() == ([], [1], [])
    assert "names no context request" in decode.decode(1)


def test_a_frozen_node_fails_the_request_by_its_deadline(single, fleet):
    prefill, tokens = single(fleet.a, "prefill"), new_tokens(2)
    decode, response = single(fleet.b, "decode", options={"handoff_timeout": 0.2}), prefill.prefill(1, tokens)
    with frozen(fleet.b.process):
        decode.receive(1, tokens, response | {"ctx_request_id": 2})
        assert decode.decode(1).startswith(("rank 0: timeout", "rank 0: unavailable"))
    (patient := single(fleet.c, "decode")).receive(1, tokens, response)
    assert patient.decode(1) == (True, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"options": {"role": "both"}}, "'role' must be one of"),
        ({"cache_transceiver_config": SimpleNamespace(backend=None)}, "cache_transceiver_config.backend"),
        ({"cache": {"use_kv_cache_manager_v2": "auto"}}, "use_kv_cache_manager_v2"),
        ({"cache": {"host_cache_size": None}}, "host_cache_size"),
        ({"cache": {"disk_cache_size": 1}}, "disk_cache_size"),
        ({"cache": {"enable_kv_pool_rebalance": True}}, "enable_kv_pool_rebalance"),
        ({"options": {"revision": ""}}, "`revision`"),
        ({"draft": {}, "draft_model": "no/such/draft"}, "speculative_model"),
        ({"mode": "DRAFT_TARGET", "draft_model": __file__}, "whose draft is in the target's cache"),
    ],
)
def test_what_cannot_work_is_refused_at_start(single, fleet, options, message):
    with pytest.raises(ValueError, match=message):
        single(fleet.a, "decode", **options)


def test_a_model_with_recurrent_state_is_refused(single, fleet):
    manager = single(fleet.a, "decode").manager
    with pytest.raises(ValueError, match="recurrent state"):
        EXECUTOR_UTILS.create_kv_cache_transceiver(
            None, None, manager, None, None, mamba_cache_manager=manager
        )


def test_an_engine_without_capacity_only_is_refused(single, fleet, monkeypatch):
    monkeypatch.delattr(KvCacheConnectorWorker, "capacity_only")
    with pytest.raises(ValueError, match="capacity_only"):
        single(fleet.a, "decode")
