"""The vLLM connector's two halves on real nodes, driven by a model of the engine's block pool.

tests/engines has the same connector in real vLLM.
"""

import itertools
import uuid
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from kvrouterd_client import Client, HashRecipe, page_hashes
from kvrouterd_client.connectors._core import Statistics
from kvrouterd_client.connectors._core_keys import to_router
from kvrouterd_client.connectors._core_namespace import Namespace
from kvrouterd_client.connectors.vllm import _hisparse
from kvrouterd_client.connectors.vllm._messages import GroupShape, Report
from kvrouterd_client.connectors.vllm._options import Options, Registrations
from kvrouterd_client.connectors.vllm._paging import Paging
from kvrouterd_client.connectors.vllm._scheduler import Scheduler
from kvrouterd_client.connectors.vllm._ticket import Ticket
from kvrouterd_client.connectors.vllm._worker import Worker
from tests.support import engines_of, eventually, frozen

PAGE_TOKENS, BLOCKS = 4, 64


def new_request(tokens, **fields):
    defaults = dict.fromkeys(
        ["kv_hints", "kv_transfer_params", "prompt_embeds", "cache_salt", "lora_request", "trace_headers"]
    )
    return SimpleNamespace(
        request_id=uuid.uuid4().hex,
        all_token_ids=tokens,
        block_hashes=page_hashes(tokens, PAGE_TOKENS),
        num_tokens=len(tokens),
        num_prompt_tokens=len(tokens),
        num_computed_tokens=0,
        num_in_flight_tokens=0,
        mm_features=[],
        **defaults | {"resumable": False, "skip_reading_prefix_cache": False} | fields,
    )


def new_tokens(count):
    return torch.randint(
        1 << 20, (count,), generator=torch.Generator().manual_seed(uuid.uuid4().int >> 65)
    ).tolist()


def rule(block_size=PAGE_TOKENS, skipped=lambda tokens: 0):
    return SimpleNamespace(block_size=block_size, get_num_skipped_tokens=skipped)


class BlockPool:
    num_gpu_blocks = BLOCKS

    def __init__(self):
        self.blocks = [SimpleNamespace(block_id=index, ref_cnt=0, is_null=False) for index in range(BLOCKS)]
        self.evicted = set()
        self.evict_blocks = self.evicted.update

    def touch(self, blocks):
        for block in blocks:
            block.ref_cnt += 1

    def free_blocks(self, blocks):
        for block in blocks:
            block.ref_cnt -= 1

    def get_num_free_blocks(self):
        return sum(not block.ref_cnt for block in self.blocks[1:])


class Engine:
    """The KV of a token is its id, in each of two layers. Each rank has one head."""

    def __init__(self, node, model, ranks=1, lookahead_tokens=0, hands_off=True, **options):
        self.pool, self.tables, self.statistics = BlockPool(), {}, Statistics()
        self.kv = torch.zeros(ranks, 2, BLOCKS, 1, PAGE_TOKENS, dtype=torch.int64)
        layers = [((1, PAGE_TOKENS), torch.int64)] * 2
        shape = GroupShape(
            stage=0, group=0, page_tokens=PAGE_TOKENS, layers=layers, ranks=ranks, head_axis=1, kv_heads=ranks
        )
        manager = SimpleNamespace(
            coordinator=SimpleNamespace(single_type_managers=[rule()]),
            get_blocks=lambda request_id: SimpleNamespace(blocks=[self.tables[request_id]]),
        )
        parsed = Options.parse({"address": node.address, "lookup_timeout": 10} | options)
        namespace = Namespace(name=model, revision=parsed.settings.revision or "1")
        paging = Paging(manager, [shape], PAGE_TOKENS, False, lookahead_tokens)
        self.scheduler = Scheduler(
            parsed, namespace, [shape], paging, self.pool, self.statistics, workers=ranks, hands_off=hands_off
        )
        self.workers = [
            Worker(parsed.settings, [(shape, list(self.kv[rank]))], {"0": 0, "1": 1}, rank, self.statistics)
            for rank in range(ranks)
        ]
        self.received, self.invalid = Counter(), set()

    def match(self, request, held=0):
        self.scheduler.add(request)
        eventually(lambda: self.scheduler.match(request, held)[0] is not None)
        return self.scheduler.match(request, held)

    def admit(self, request, held=0):
        tokens, _ = self.match(request, held)
        free = (block for block in self.pool.blocks[1:] if not block.ref_cnt)
        self.tables[request.request_id] = list(itertools.islice(free, -(-request.num_tokens // PAGE_TOKENS)))
        self.pool.touch(self.tables[request.request_id])
        self.scheduler.allocated(request, tokens)
        request.num_computed_tokens = held + tokens
        return tokens

    def step(self, request=None, tokens=0, aborted=()):
        step, report = self.scheduler.build_step({request.request_id: tokens} if request else {}), Report()
        received, invalid = set(), set()
        for rank, worker in enumerate(self.workers):
            worker.begin_step(step)
            worker.start_loads()
            for layer in range(2 * bool(request)):
                worker.wait_for_layer(str(layer))
                for position in range(request.num_computed_tokens, request.num_computed_tokens + tokens):
                    block = self.tables[request.request_id][position // PAGE_TOKENS].block_id
                    self.kv[rank, layer, block, 0, position % PAGE_TOKENS] = request.all_token_ids[position]
                worker.layer_computed(str(layer))
            worker.end_forward()
            ended = worker.received(aborted)
            self.received.update(ended.requests)
            received |= {name for name in ended.requests if self.received[name] == len(self.workers)}
            invalid.update(*ended.invalid_blocks.values())
            report += worker.report() or Report()
        if request:
            request.num_computed_tokens += tokens
        self.invalid |= invalid
        self.scheduler.update(report, received, invalid)

    def await_load(self, request, **options):
        eventually(lambda: self.step(**options) or self.received[request.request_id] == len(self.workers))

    def finish(self, request, completed=True):
        params = self.scheduler.finish(request, completed)
        self.pool.free_blocks(self.tables[request.request_id])
        return params

    def settle(self):
        eventually(lambda: self.step() or not self.scheduler.pins)

    def serve(self, tokens, **fields):
        request = new_request(tokens, **fields)
        assert not self.admit(request)
        self.step(request, len(tokens))
        params = self.finish(request)
        self.settle()
        return params

    def has_kv(self, request, start, stop):
        blocks = [block.block_id for block in self.tables[request.request_id]]
        held = self.kv[:, :, blocks].flatten(2)[..., start:stop]
        return bool((held == torch.tensor(request.all_token_ids[start:stop])).all())

    def finds(self, tokens):
        request = new_request(tokens)
        found, _ = self.match(request)
        self.scheduler.finish(request, completed=False)
        return found


@pytest.fixture
def start():
    engines, model = [], uuid.uuid4().hex
    yield lambda node, **options: engines.append(Engine(node, model, **options)) or engines[-1]
    for engine in engines:
        for half in (engine.scheduler, *engine.workers):
            half.close()


@pytest.mark.parametrize(("count", "held", "expected"), [(14, 0, 12), (14, 8, 4), (12, 0, 11), (3, 0, 0)])
def test_a_peer_loads_the_full_pages_that_it_lacks(fleet, start, count, held, expected):
    source, reader, tokens = start(fleet.a, ranks=2), start(fleet.b, ranks=2), new_tokens(count)
    source.serve(tokens)
    eventually(lambda: reader.finds(tokens) == held + expected)
    request = new_request(tokens)
    assert reader.admit(request, held) == expected
    if expected:
        reader.await_load(request)
        assert reader.has_kv(request, held, held + expected)
    reader.step(request, count - held - expected)
    assert not reader.scheduler.pins, "pages that the fleet has are not saved again"
    assert source.pool.get_num_free_blocks() == BLOCKS - 1


def test_a_lookup_does_not_block_and_a_silent_node_is_a_miss(fleet, start):
    engine, request = start(fleet.a, lookup_timeout=0.3), new_request(new_tokens(9))
    with frozen(fleet.a.process):
        engine.scheduler.add(request)
        assert engine.scheduler.match(request, 0) == (None, False)
        assert engine.match(request) == (0, False)
    assert engine.statistics.totals()["lookup_timeout"] == 1


def test_blocks_stay_pinned_until_every_rank_has_saved_them(fleet, start):
    engine, request = start(fleet.a, ranks=2), new_request(new_tokens(9))
    engine.admit(request)
    with frozen(fleet.a.process):
        engine.step(request, 9)
        engine.finish(request)
        engine.workers[0].quiesce()
        engine.step()
        assert engine.pool.get_num_free_blocks() == BLOCKS - 3
    engine.settle()
    assert engine.pool.get_num_free_blocks() == BLOCKS - 1


def test_a_short_load_names_exactly_the_invalid_blocks(fleet, start):
    engine, tokens = start(fleet.a), new_tokens(17)
    engine.serve(tokens)
    request = new_request(tokens)
    engine.match(request)
    request.block_hashes[2] = bytes(32)  # As if the page had been evicted since the lookup.
    assert engine.admit(request) == 16
    engine.await_load(request)
    assert engine.invalid == {block.block_id for block in engine.tables[request.request_id][2:4]}
    assert engine.has_kv(request, 0, 8)
    assert engine.scheduler.match(request, 0) == (0, False), "a failed load is not tried again"


def test_a_failed_layerwise_load_is_neither_saved_nor_left_in_the_engines_cache(fleet, start):
    engine, tokens = start(fleet.a, layerwise=True), new_tokens(17)
    engine.serve(tokens[:9])
    request = new_request(tokens)
    assert engine.match(request) == (8, False)
    request.block_hashes[1] = bytes(32)
    engine.admit(request)
    engine.step(request, 9)
    assert not engine.scheduler.pins
    assert engine.pool.evicted == {block.block_id for block in engine.tables[request.request_id][1:]}


def test_an_aborted_load_is_still_reported_as_received(fleet, start):
    engine, tokens = start(fleet.a, load_timeout=60), new_tokens(9)
    engine.serve(tokens)
    request = new_request(tokens)
    engine.admit(request)
    with frozen(fleet.a.process):
        engine.step()
        engine.finish(request, completed=False)
        engine.await_load(request, aborted=[request.request_id])
    assert engine.statistics.totals()["load_cancelled"] == 1


def test_backpressure_defers_saves_and_counts_them(fleet, start, monkeypatch):
    engine, kept, dropped = start(fleet.a), new_request(new_tokens(9)), new_request(new_tokens(9))
    engine.admit(kept)
    engine.admit(dropped)
    with monkeypatch.context() as patch:
        patch.setattr(Client, "backpressure", True)
        patch.setattr("kvrouterd_client.connectors.vllm._scheduler._BACKPRESSURE_S", 60)
        engine.step()
        engine.step(kept, 9)
        engine.step(dropped, 9)
        engine.finish(dropped)
        patch.setattr("kvrouterd_client.connectors.vllm._scheduler._BACKPRESSURE_S", 0)
        engine.step()
    engine.finish(kept)
    engine.settle()
    assert (engine.finds(kept.all_token_ids), engine.finds(dropped.all_token_ids)) == (8, 0)
    assert {"store_deferred": 2, "store_skipped": 1}.items() <= engine.statistics.totals().items()


def test_a_hint_reaches_the_node(fleet, start):
    source, reader, tokens = start(fleet.a), start(fleet.b), new_tokens(9)
    source.serve(tokens)
    blocks = to_router(page_hashes(tokens, PAGE_TOKENS), "vllm")
    hint = {"source_control_endpoint": f"tcp://{fleet.a.listen}", "block_hashes": blocks}
    in_params = [{"kv_transfer_params": {key: hint}} for key in ("kv_hint", "router_hint", "kv_hints")]
    for fields in ({"kv_hints": hint}, *in_params):
        followed = fleet.b.metric("kvrouterd_hints_total", outcome="followed")
        assert reader.match(new_request(tokens, **fields)) == (8, True)
        assert fleet.b.metric("kvrouterd_hints_total", outcome="followed") == followed + 1


def test_prefill_hands_over_once_and_only_to_its_own_prompt(fleet, start):
    prefill, decode, tokens = start(fleet.a, ranks=2), start(fleet.b, ranks=2), new_tokens(11)
    params = prefill.serve(tokens, kv_transfer_params={"do_remote_decode": True})
    for other in (
        new_request([*tokens[:9], 1, 2], kv_transfer_params=params),
        new_request(tokens, kv_transfer_params=params, cache_salt="other"),
    ):
        assert decode.match(other)[0] <= 8
    assert decode.statistics.totals()["take_invalid"] == 2
    request = new_request(tokens, kv_transfer_params=params)
    assert decode.admit(request, held=4) == 6
    decode.await_load(request)
    assert decode.has_kv(request, 4, 10)
    assert decode.match(new_request(tokens, kv_transfer_params=params))[0] <= 8


def test_a_drafter_that_reads_ahead_saves_and_hands_over_only_final_kv(fleet, start):
    prefill, decode = (start(fleet.a, lookahead_tokens=3) for _ in range(2))
    tokens = new_tokens(13)
    params = prefill.serve(tokens, kv_transfer_params={"do_remote_decode": True})
    assert decode.finds(tokens) == 8
    assert decode.match(new_request([*tokens[:-1], 1], kv_transfer_params=params))[0] == 8
    request = new_request(tokens, kv_transfer_params=params)
    assert decode.admit(request) == 10
    decode.await_load(request)
    assert decode.has_kv(request, 0, 10)


def test_a_handoff_is_left_to_another_connector(fleet, start):
    engine, tokens = start(fleet.a, hands_off=False), new_tokens(9)
    assert engine.serve(tokens, kv_transfer_params={"do_remote_decode": True}) is None
    request = new_request(tokens, kv_transfer_params={"do_remote_prefill": True})
    assert engine.match(request) == (0, False)
    request.kv_transfer_params["do_remote_prefill"] = False  # As NIXL's connector does, also if it fails.
    assert engine.match(request) == (8, True)
    assert "take_invalid" not in engine.statistics.totals()


def test_what_another_connector_loads_is_saved_only_after_that_step(fleet, start):
    engine, request = start(fleet.a), new_request(new_tokens(13))
    engine.admit(request)
    request.num_computed_tokens = 8
    engine.step(request, 1)
    assert not engine.statistics.totals().get("store_ok") and not engine.scheduler.pins
    engine.step(request, 4)
    engine.settle()
    assert engine.finds(request.all_token_ids) == 12


def test_a_prompt_that_another_connector_shortens_after_the_lookup(fleet, start):
    engine, tokens = start(fleet.a), new_tokens(12)
    engine.serve(tokens)
    request = new_request(tokens)
    engine.match(request)
    request.num_tokens = 11
    request.block_hashes.pop()
    assert engine.admit(request) == 8
    engine.await_load(request)
    assert engine.has_kv(request, 0, 8)


@pytest.mark.parametrize(
    ("version", "stages", "roles", "message"),
    [
        ("0.33.0", 1, ["sparse", "indexer"], "needs vLLM 0.35"),
        ("0.35.0", 2, ["sparse", "indexer"], "--pipeline-parallel-size 1"),
        ("0.35.0", 1, ["sparse", "indexer", None], "only sparse attention"),
    ],
)
def test_what_hisparse_cannot_hand_over_is_refused(version, stages, roles, message):
    config = SimpleNamespace(parallel_config=SimpleNamespace(pipeline_parallel_size=stages))
    group = SimpleNamespace(kv_cache_specs={role: SimpleNamespace(cache_role=role) for role in roles})
    with pytest.raises(ValueError, match=message):
        _hisparse.check(config, SimpleNamespace(transfer_groups=[group]), version)


def test_an_unwanted_handoff_is_withdrawn(fleet, start):
    prefill, first, tokens = start(fleet.a), start(fleet.a), new_tokens(3)
    params = prefill.serve(tokens, kv_transfer_params={"do_remote_decode": True})
    assert fleet.a.metric("kvrouterd_offered_pages")
    request = new_request(tokens, kv_transfer_params=params)
    first.scheduler.add(request)
    first.scheduler.finish(request, completed=False)
    eventually(lambda: not fleet.a.metric("kvrouterd_offered_pages"))


@pytest.mark.parametrize(
    "fields", [None, 7, {"version": 2}, {"version": 1, "id": "x", "tokens": 3}, {"version": 1, "id": 1}]
)
def test_a_malformed_ticket_is_named(fields):
    with pytest.raises(ValueError, match="kvrouterd_handoff"):
        Ticket.parse({"kvrouterd_handoff": fields})


def test_a_reset_takes_the_operators_revision_or_a_random_one(fleet, start, tmp_path):
    (file := tmp_path / "revision").write_text("1")
    named, unnamed, tokens = start(fleet.a, revision_file=str(file)), start(fleet.a), new_tokens(9)
    named.serve(tokens)
    named.scheduler.reset()
    unnamed.scheduler.reset()
    assert (named.finds(tokens), unnamed.finds(tokens)) == (8, 0)
    named.scheduler.reset()
    file.write_text("2\n")
    named.serve(tokens)
    assert start(fleet.a, revision="2").finds(tokens) == 8
    named.admit(new_request(new_tokens(5)))
    named.scheduler.reset()
    assert named.finds(tokens) == 0, "an engine that kept old KV must leave the named revision"


def test_a_request_whose_adapter_was_replaced_neither_saves_nor_loads(fleet, start):
    engine, adapter = start(fleet.a), SimpleNamespace(is_current=lambda: True)
    engine.serve(known := new_tokens(9))
    running, waiting = (
        new_request(new_tokens(9), kv_transfer_params={"do_remote_decode": True}),
        new_request(known),
    )
    for request in (running, waiting):
        engine.scheduler.add(request, adapter)
    engine.admit(running)
    adapter.is_current = lambda: False
    engine.step(running, 9)
    assert engine.finish(running) is None
    engine.settle()
    assert engine.finds(running.all_token_ids) == engine.match(waiting)[0] == 0


def test_a_client_is_renewed_before_its_registrations_run_out(fleet):
    namespace = Namespace(name="m", revision="0")
    registrations = Registrations(
        Options.parse({"address": fleet.a.address}).settings, namespace, lambda *_: []
    )
    first = registrations.client
    registrations.describe_engine(recipe=HashRecipe(page_tokens=1, test_hash=b""))
    registrations.report_load(3)
    for _ in range(16):
        registrations.use(namespace.after_update())
    assert registrations.client is not first
    eventually(
        lambda: (
            [(each.report.model, each.busy_requests) for each in engines_of(fleet.a).connectors]
            == [(registrations.namespace.model, 3)]
        )
    )
    registrations.client.close()


@pytest.mark.parametrize("options", [{"revision_file": 7}, {"revision_file": "/nonexistent"}])
def test_a_bad_revision_file_is_refused(options):
    with pytest.raises(ValueError, match="revision_file"):
        Options.parse(options)


FULL, WINDOW, STATE = rule(), rule(skipped=lambda tokens: tokens - 5), rule(8, lambda tokens: tokens - 1)


@pytest.mark.parametrize(
    ("groups", "held", "limit", "drops", "expected"),
    [
        ([(FULL, "1101")], 0, 99, False, 8),
        ([(FULL, "0011")], 8, 99, False, 16),
        ([(FULL, "1111")], 0, 99, True, 12),
        ([(FULL, "0000")], 0, 99, True, 0),
        ([(FULL, "")], 8, 99, False, 8),
        ([(FULL, "111111"), (WINDOW, "001101")], 0, 99, False, 16),
        ([(FULL, "111011"), (WINDOW, "000011")], 0, 99, False, 0),
        ([(FULL, "1111"), (WINDOW, "0011")], 0, 15, False, 15),
        ([(FULL, "111111"), (STATE, "010")], 0, 99, False, 16),
        ([(FULL, "1111"), (STATE, "11")], 0, 15, False, 8),
    ],
)
def test_the_longest_prefix_suits_every_group(groups, held, limit, drops, expected):
    rules = [each for each, _ in groups]
    shapes = [
        GroupShape(stage=0, group=index, page_tokens=each.block_size, layers=[], is_state=each is STATE)
        for index, each in enumerate(rules)
    ]
    manager = SimpleNamespace(coordinator=SimpleNamespace(single_type_managers=rules))
    present = {index: bytes(map(int, flags)) for index, (_, flags) in enumerate(groups)}
    assert Paging(manager, shapes, PAGE_TOKENS, drops).longest_prefix(present, held, limit) == expected
