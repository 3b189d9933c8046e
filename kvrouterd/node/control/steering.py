"""The control calls that move no pages: list models and pins, change a quota, drain and resume."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

import grpc

from kvrouterd.node.control.fleet import Fleet
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.memory.usage import quotas
from kvrouterd.serving.models import is_internal
from kvrouterd.serving.settings.values import label
from kvrouterd_client._protocol.generated import common_pb2, control_pb2
from kvrouterd_client._protocol.generated.status_pb2 import GetStatusResponse
from kvrouterd_client._protocol.identity import ShelfSpec
from kvrouterd_client._protocol.wire import MAX_REQUEST_PAGES, MAX_TIMEOUT_S, join_hashes

log = logging.getLogger(__name__)

# The most that a status lists.
MAX_NAMESPACES = 256


class Steering:
    """A part of the gRPC service for operators."""

    def __init__(
        self,
        memory: Memory,
        fleet: Fleet,
        namespaces: Callable[[], list[GetStatusResponse.Namespace]],
        tell_routers: Callable[[], None],
        stored_specs: Callable[[], Iterable[ShelfSpec]],
    ) -> None:
        """`stored_specs` are the shelves that the object store has."""
        self._stored_specs = stored_specs
        self._memory = memory
        self._fleet = fleet
        self._namespaces = namespaces
        self._tell_routers = tell_routers

    async def ListModels(self, _: Any, context: Any) -> control_pb2.ListModelsResponse:
        outcome = control_pb2.Outcome(status=common_pb2.STATUS_OK)
        deadline_s = time.monotonic() + (context.time_remaining() or MAX_TIMEOUT_S) / 2
        others = [each.namespaces for each in await self._fleet.statuses(outcome, deadline_s)]
        if any(len(each) == MAX_NAMESPACES for each in others) and not outcome.detail:
            outcome.status = common_pb2.STATUS_FULL
            outcome.detail = f"another node listed only its {MAX_NAMESPACES} largest namespaces"
        names: dict[tuple[str, str], set[str]] = {}
        stored = [GetStatusResponse.Namespace(identity=spec.identity) for spec in self._stored_specs()]
        for namespaces in (self._namespaces(), stored, *others):
            for each in namespaces:
                if not is_internal(each.identity):
                    key = each.identity.get("model", ""), each.identity.get("tenant", "")
                    names.setdefault(key, set()).update(each.served_names)
        response = control_pb2.ListModelsResponse(outcome=outcome)
        for (model, tenant), served_names in sorted(names.items()):
            response.models.add(model=model, tenant=tenant, served_names=sorted(served_names))
        return response

    async def ListPins(self, *_: Any) -> control_pb2.ListPinsResponse:
        response, listed_pages = control_pb2.ListPinsResponse(), 0
        for pin in self._memory.pins.listed():
            entry = response.pins.add(
                model=pin.shelf.spec.identity.get("model"),
                tenant=pin.shelf.spec.identity.get("tenant"),
                pages=len(pin.rows),
                size_bytes=len(pin.rows) * pin.shelf.page_bytes,
                expires_in_ms=max(0, round(1000 * (pin.expires_unix_s - time.time()))),
            )
            listed_pages += len(pin.rows)
            if listed_pages <= MAX_REQUEST_PAGES:
                hashes = self._memory.pins.hashes(pin)
                for length in set(map(len, hashes)):
                    entry.hashes.append(join_hashes([each for each in hashes if len(each) == length]))
        return response

    async def SetQuota(
        self, request: control_pb2.SetQuotaRequest, context: Any
    ) -> control_pb2.SetQuotaResponse:
        try:
            evicted_pages = self._memory.set_quota(label(request.tenant), request.limit_bytes or None)
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the quota's tenant: {error}")
        log.info("the quota of tenant %r is now %s", request.tenant, request.limit_bytes or "lifted")
        _, used_bytes = quotas(self._memory).get(request.tenant, (0, 0))
        return control_pb2.SetQuotaResponse(used_bytes=used_bytes, evicted_pages=evicted_pages)

    async def SetDrained(
        self, request: control_pb2.SetDrainedRequest, _: Any
    ) -> control_pb2.SetDrainedResponse:
        was_drained = self._memory.is_drained
        if request.drained != was_drained:
            self._memory.is_drained = request.drained
            self._tell_routers()
            log.info("the node is %s", "drained" if request.drained else "back in service")
        return control_pb2.SetDrainedResponse(was_drained=was_drained)
