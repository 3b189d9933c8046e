"""The connector in vLLM's scheduler: looks prefixes up, and plans the workers' loads and saves."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvrouterd_client import Cache, Client, continue_trace
from kvrouterd_client.connectors._core import Statistics, Tracker
from kvrouterd_client.connectors._core_namespace import Namespace
from kvrouterd_client.connectors.vllm._adapters import LoadedAdapter
from kvrouterd_client.connectors.vllm._messages import GroupShape, Job, Report, Step
from kvrouterd_client.connectors.vllm._options import Options, Registrations, hint_of, transfer_params
from kvrouterd_client.connectors.vllm._paging import Paging
from kvrouterd_client.connectors.vllm._pins import Pins
from kvrouterd_client.connectors.vllm._ticket import Ticket

log = logging.getLogger("kvrouterd_client")

# A lookup starts when its request arrives, and starts again if the request then queues for longer than this.
_LOOKUP_LIFE_S = 1.0
# Workers report backpressure in every step while it lasts.
_BACKPRESSURE_S = 0.25
_REMEMBERED_TICKETS = 4096


@dataclass
class _Lookup:
    started_s: float
    is_awaited: bool = False
    present: dict[int, bytes] | None = None
    """By group, a flag for each page."""


@dataclass
class _State:
    request: Any
    adapter: LoadedAdapter | None = None
    lookup: _Lookup | None = None
    held_tokens: int = 0
    """What the engine's own cache had at the last match, and then what this connector loads too."""
    load_failed: bool = False
    may_save: bool = True
    saved_tokens: int = 0
    """The fleet has these, or has been sent them."""
    was_deferred: bool = False
    to_take: Ticket | None = None
    taking: Ticket | None = None
    to_offer_tokens: int = 0
    offered: Ticket | None = None

    def has_its_weights(self) -> bool:
        """False once the adapter that its hashes name may have been replaced."""
        return not self.adapter or self.adapter.is_current()


class Scheduler:
    def __init__(
        self,
        options: Options,
        namespace: Namespace,
        shapes: Sequence[GroupShape],
        paging: Paging,
        block_pool: Any,
        statistics: Statistics,
        *,
        workers: int = 1,
        loads: bool = True,
        saves: bool = True,
        hands_off: bool = True,
    ) -> None:
        self._options, self._settings, self._statistics = options, options.settings, statistics
        self._shapes, self._paging, self._pool = shapes, paging, block_pool
        self._loads, self._saves = loads, saves
        self._hisparse = any(shape.role for shape in shapes)
        self._hands_off = hands_off
        self.registrations = Registrations(options.settings, namespace, self._register)
        self.pins = Pins(block_pool, workers)
        self._lookups: Tracker[str] = Tracker("lookup", statistics)
        self._states: dict[str, _State] = {}
        self._step = Step(namespace)
        self._admitted: set[str] = set()
        # The blocks of requests that ran in the step of a layer-wise load, which may yet fail.
        self._unconfirmed: list[list[int]] = []
        self._seen_tickets: dict[Ticket, None] = {}
        self._awaits_revision = False
        self._backpressure_until_s = 0.0

    def add(self, request: Any, adapter: LoadedAdapter | None = None) -> None:
        if request.request_id in self._states:
            return
        # A streaming session rewrites its last tokens, so its hashes may not name its blocks.
        state = self._states[request.request_id] = _State(
            request, adapter, may_save=self._saves and not request.resumable
        )
        params, may_hand_off = transfer_params(request), self._hands_off and request.prompt_embeds is None
        if params.get("do_remote_decode") and may_hand_off and state.may_save:
            state.to_offer_tokens = self._paging.handoff_tokens(request.num_prompt_tokens)
        if params.get("do_remote_prefill") and may_hand_off:
            state.to_take = self._accept_ticket(request, params)
        if self._may_load(state) and not state.to_take and not self._awaits_revision:
            self._start_lookup(state)

    def match(self, request: Any, held_tokens: int) -> tuple[int | None, bool]:
        """Tokens to load beyond `held_tokens`, or None for not yet known, and whether between steps."""
        if self._awaits_revision:
            self._awaits_revision = False
            self.registrations.use(self._options.after_update(self.registrations.namespace))
        state = self._states[request.request_id]
        state.held_tokens = held_tokens
        if not self._may_load(state):
            return 0, False
        if state.to_take and state.to_take.tokens > held_tokens:
            return state.to_take.tokens - held_tokens, True
        # Another connector may have shortened the prompt since its lookup.
        limit = min(request.num_tokens - 1, len(request.block_hashes) * self._paging.hash_tokens)
        layerwise = self._settings.layerwise
        if layerwise:
            # The forward must not write to a page that is still arriving.
            limit = self._paging.last_boundary(limit)
        if self._paging.last_boundary(limit + 1) <= held_tokens:
            return 0, False
        if (present := self._present(state)) is None:
            return None, False
        tokens = self._paging.longest_prefix(present, held_tokens, limit) - held_tokens
        return tokens, tokens > 0 and not layerwise

    def allocated(self, request: Any, external_tokens: int) -> None:
        state = self._states[request.request_id]
        held, end = state.held_tokens, state.held_tokens + external_tokens
        state.held_tokens = end
        self._admitted.add(request.request_id)
        if state.lookup and state.lookup.present:
            state.saved_tokens = self._paging.longest_prefix(state.lookup.present, 0, request.num_tokens)
        self._forget_lookup(state)
        ticket, state.to_take = state.to_take, None
        if ticket and external_tokens and ticket.tokens == end:
            # The prefill engine has saved these pages.
            state.taking, state.saved_tokens = ticket, end
            self._step.loads[request.request_id] = Job(
                self._paging.to_hand_off(request, held, end), ticket.id, trace_headers=request.trace_headers
            )
            return
        self._withdraw(ticket)
        if external_tokens:
            pages = self._paging.to_load(request, held, end)
            layerwise = self._settings.layerwise and not ticket
            self._step.loads[request.request_id] = Job(
                pages, hint=hint_of(request), layerwise=layerwise, trace_headers=request.trace_headers
            )

    def build_step(self, scheduled_tokens: Mapping[str, int]) -> Step:
        """Called before vLLM adds this step's tokens to each request's count."""
        may_fail = any(job.layerwise for job in self._step.loads.values())
        # Another connector's load may also run, and fail, in this step's forward.
        may_fail |= any(
            state.request.num_computed_tokens > state.held_tokens
            for state in map(self._states.get, self._admitted)
            if state
        )
        self._unconfirmed = []
        for request_id, tokens in scheduled_tokens.items():
            state = self._states[request_id]
            if may_fail and request_id in self._admitted:
                self._unconfirmed.append(self._paging.block_ids(state.request))
            else:
                self._save(state, state.request.num_computed_tokens + tokens)
        self._admitted.clear()
        self._report_load()
        step, self._step = self._step, Step(self.registrations.namespace)
        step.namespace = self.registrations.namespace
        return step

    def update(self, report: Report, received: Collection[str], invalid_blocks: Collection[int]) -> None:
        self.pins.release(report.ended_saves)
        if report.backpressure:
            self._backpressure_until_s = time.monotonic() + _BACKPRESSURE_S
        for request_id in report.failed_loads & self._states.keys():
            state = self._states[request_id]
            # After a handoff, the prefix cache is still worth a try.
            state.load_failed, state.saved_tokens = not state.taking, 0
            self._withdraw(state.taking)
        for request_id in self._states.keys() & received if received else ():
            self._states[request_id].taking = None
        for blocks in self._unconfirmed if invalid_blocks else ():
            # vLLM leaves them in its prefix cache, where they would outlive an aborted request.
            first = next(
                (index for index, block in enumerate(blocks) if block in invalid_blocks), len(blocks)
            )
            self._pool.evict_blocks(set(blocks[first:]))

    def finish(self, request: Any, completed: bool) -> dict[str, Any] | None:
        """Returns the response's `kv_transfer_params`."""
        if (state := self._states.pop(request.request_id, None)) is None:
            return None
        self._forget_lookup(state)
        self._withdraw(state.to_take or state.taking)
        self._report_load()
        if not completed:
            self._withdraw(state.offered)
            return None
        self._save(state, request.num_computed_tokens - request.num_in_flight_tokens, is_last_chance=True)
        return state.offered.to_params() if state.offered else None

    def reset(self) -> None:
        """The weights may be about to change. Their revision is read when the next request is scheduled."""
        self._step.saves = {number: Job({}) for number in self._step.saves}
        for state in self._states.values():
            self._forget_lookup(state)
            state.saved_tokens = 0
        self._awaits_revision = self._pool.get_num_free_blocks() == self._pool.num_gpu_blocks - 1
        if not self._awaits_revision:
            # vLLM could not empty its own cache, so KV of the old weights lives on in this engine.
            self.registrations.use(self.registrations.namespace.after_update())
            log.warning("vLLM reset its caches while they were in use: this engine shares no pages for now")

    def close(self) -> None:
        self.registrations.client.close()

    def _register(self, client: Client, namespace: Namespace) -> list[tuple[GroupShape, Cache]]:
        """A lookup needs only the shapes of the workers' tensors."""
        caches = []
        for shape in self._shapes:
            tensors = [torch.empty((), dtype=dtype).expand(1, *size) for size, dtype in shape.layers]
            caches.append((shape, shape.register(client, namespace, tensors, rank=0)))
        return caches

    def _may_load(self, state: _State) -> bool:
        # 0.35 renamed it.
        request = state.request
        skips = getattr(request, "skip_reading_prefix_cache", None) or getattr(
            request, "skip_reading_external_kv", None
        )
        # The connector that takes the handoff clears this flag once the request has its blocks.
        if not self._hands_off and transfer_params(request).get("do_remote_prefill"):
            return False
        return self._loads and not state.load_failed and not skips and state.has_its_weights()

    def _accept_ticket(self, request: Any, params: Mapping[str, Any]) -> Ticket | None:
        try:
            ticket = Ticket.parse(params)
            fits = ticket.fits(request, self._paging.lookahead_tokens)
            if not fits or not self._paging.can_end_at(ticket.tokens):
                raise ValueError("it was made for another prompt or page size")
            if ticket.hisparse != self._hisparse:
                lacking = "prefill" if self._hisparse else "decode"
                raise ValueError(f'the {lacking} engine lacks the kvrouterd option "hisparse": true')
        except ValueError as error:
            log.warning("kvrouterd ignores the handoff of request %s: %s", request.request_id, error)
            self._statistics.count("take_invalid")
            return None
        # The samples of one request carry one ticket, and an offer can be taken once.
        if ticket in self._seen_tickets:
            return None
        self._seen_tickets[ticket] = None
        if len(self._seen_tickets) > _REMEMBERED_TICKETS:
            del self._seen_tickets[next(iter(self._seen_tickets))]
        return ticket

    def _withdraw(self, ticket: Ticket | None) -> None:
        if ticket:
            for shape, cache in self.registrations.caches:
                cache.withdraw(shape.handoff_id(ticket.id), self._settings.load_timeout)

    def _start_lookup(self, state: _State) -> _Lookup | None:
        self._forget_lookup(state)
        request, hint = state.request, hint_of(state.request)
        if self._paging.last_boundary(request.num_tokens):
            for shape, cache in self.registrations.caches:
                hashes = self._paging.hashes(request, shape.group)
                with continue_trace(request.trace_headers):
                    lookup = cache.start_lookup(hashes, self._settings.lookup_timeout, hint=hint)
                self._lookups.add(request.request_id, lookup)
            state.lookup = _Lookup(time.monotonic())
        return state.lookup

    def _forget_lookup(self, state: _State) -> None:
        if state.request.request_id in self._lookups:
            self._lookups.cancel(state.request.request_id)
            self._lookups.pop(state.request.request_id)
        state.lookup = None

    def _present(self, state: _State) -> dict[int, bytes] | None:
        lookup, request_id = state.lookup, state.request.request_id
        if not lookup or (not lookup.is_awaited and time.monotonic() - lookup.started_s > _LOOKUP_LIFE_S):
            lookup = self._start_lookup(state)
            assert lookup
        lookup.is_awaited = True
        if lookup.present is None and self._lookups.has_ended(request_id):
            lookup.present = {}
            for shape, found in zip(self._shapes, self._lookups.pop(request_id), strict=True):
                # Each pipeline stage has its own part of a group.
                others = lookup.present.get(shape.group, found.present)
                lookup.present[shape.group] = bytes(map(min, others, found.present))
        return lookup.present

    def _save(self, state: _State, computed_tokens: int, is_last_chance: bool = False) -> None:
        """The workers start these transfers after the next forward, which completes `computed_tokens`."""
        request, paging = state.request, self._paging
        if not state.may_save:
            return
        if 0 < state.to_offer_tokens <= computed_tokens:
            tokens, state.to_offer_tokens = state.to_offer_tokens, 0
            if paging.has_prefix(request, tokens) and state.has_its_weights():
                state.offered = Ticket.issue(request, tokens, paging.lookahead_tokens, self._hisparse)
                offered = paging.to_hand_off(request, 0, tokens)
                self._pin(Job(offered, state.offered.id, trace_headers=request.trace_headers))
        end = paging.final_tokens(request, computed_tokens)
        if end <= state.saved_tokens or not state.has_its_weights():
            return
        if self.pins.are_many or time.monotonic() < self._backpressure_until_s:
            if is_last_chance or not state.was_deferred:
                self._statistics.count("store_skipped" if is_last_chance else "store_deferred")
            state.was_deferred = True
            return
        if pages := paging.to_save(request, state.saved_tokens, end):
            self._pin(Job(pages, layerwise=self._settings.layerwise, trace_headers=request.trace_headers))
        state.saved_tokens = end

    def _pin(self, job: Job) -> None:
        self._step.saves[self.pins.add(block for pages in job.groups.values() for block in pages.blocks)] = (
            job
        )

    def _report_load(self) -> None:
        self.registrations.report_load(len(self._states))
