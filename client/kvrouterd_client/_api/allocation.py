"""KV tensors that live in the node's pool, so that pages come and go without a copy in the engine."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kvrouterd_client._api.cache import DEFAULT_TIMEOUT_S, Cache
from kvrouterd_client._api.transfer import Store, Transfer
from kvrouterd_client._layout import tensors
from kvrouterd_client._layout.group import Group
from kvrouterd_client._layout.layout import Layout
from kvrouterd_client._operations.operation import Operation, Scope
from kvrouterd_client._operations.retract import RetractOperation
from kvrouterd_client._operations.store import StoreOperation
from kvrouterd_client._protocol.arguments import check_slots, integers, seconds
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.results import Result, Status, status_from_wire
from kvrouterd_client._protocol.wire import Integers, check_hashes
from kvrouterd_client._session.allocated_slots import AllocatedSlots
from kvrouterd_client._session.mapping import LapsedError

log = logging.getLogger("kvrouterd_client")


class Allocation(Cache):
    """A cache whose tensors the node provides, as `Client.allocate` returns it.

    After a load that fell short, reuse its slots only once it is `released`.
    """

    layers: list[Any]
    """The tensors, in the order and form of the templates, filled with zeros."""

    @property
    def direct(self) -> bool:
        """False if the node could not give the memory: the tensors are ordinary, and pages are copied."""
        return bool(self._layout.extents)

    def publish(self, hashes: Sequence[bytes], slots: Any, timeout: float = DEFAULT_TIMEOUT_S) -> Store:
        """`store`, in place. Whatever its result, leave the slots unchanged until they are retracted."""
        hashes = check_hashes(hashes)
        tokens = len(hashes) * self._layout.page_tokens
        legs = self._layout.own_legs(hashes, super()._slots(slots, tokens, written=True), tokens)
        return Store(
            StoreOperation(self._scope, seconds("timeout", timeout), legs, tokens, False, in_place=True)
        )

    def retract(self, slots: Any, timeout: float = DEFAULT_TIMEOUT_S) -> Transfer[Result]:
        """Withdraws what is published in the slots. They may be reused once the status is `ok`."""
        layout = self._layout
        by_extent = []
        for spec, group, own in zip(layout.specs, layout.groups, self._by_group(slots), strict=True):
            check_slots(indexes := np.unique(integers("slots", own)), group.slots, written=False)
            if extent := layout.extents.get(spec.id):
                by_extent.append((extent, indexes))
        return Transfer(RetractOperation(self._scope, seconds("timeout", timeout), by_extent))

    def _slots(self, slots: Any, tokens: int, written: bool, skipped: int = 0) -> list[Integers]:
        checked = super()._slots(slots, tokens, written, skipped)
        for spec, own in zip(self._layout.specs, checked, strict=True):
            if written and (extent := self._layout.extents.get(spec.id)) and extent.published[own].any():
                raise ValueError(f"slot {own[extent.published[own].argmax()]} is published: retract it first")
        return checked


class _AllocateOperation(Operation[Result]):
    """Asks the node for each group's slots."""

    def __init__(self, scope: Scope, timeout_s: float, slots: list[int], device: Any) -> None:
        super().__init__(scope, timeout_s)
        self._slots = slots
        self._device = device
        self._handles = list[int]()
        self.granted: dict[int, tuple[AllocatedSlots, Any]] = {}

    def _begin(self) -> None:
        session = self.session
        session.greeted.wait(self._timeout_s)
        session.open_device(self._device)
        pool = session.pool_number(self._device)
        if not session.pools or (self._device is not None and not pool):
            self.stop(
                Status.UNAVAILABLE,
                session.failure or f"it has no pool on {self._device or 'the host'} that this client can map",
            )
            return
        self._handles = [self.listen(partial(self._on_event, index)) for index in range(len(self._slots))]
        for handle, spec, slots in zip(self._handles, self.layout.specs, self._slots, strict=True):
            session.send(
                handle, allocate=engine_pb2.Allocate(shelf=session.shelf(spec), slots=slots, pool=pool)
            )

    def _on_event(self, index: int, event: engine_pb2.Event) -> None:
        if event.HasField("end") or not (pools := self.session.pools):
            self.stop(status_from_wire(event.end.status), event.end.detail)
            return
        try:
            extent = AllocatedSlots(pools, self.layout.specs[index], self._slots[index], event.allocated)
        except LapsedError:
            self.stop(Status.UNAVAILABLE, "the node took its space back")
            return
        self.session.adopt(extent, event.id)
        self.granted[index] = extent, extent.memory(pools)
        if len(self.granted) == len(self._slots):
            self.stop(Status.OK)

    def _conclude(self, status: Status, detail: str) -> Result:
        if status is not Status.OK:
            self.granted.clear()
            for handle in self._handles:
                self.session.send(handle, finish=engine_pb2.Finish())
        return Result(pages=0, status=status, detail=detail)


def allocate(
    templates: Sequence[Group],
    device: Any,
    timeout_s: float,
    register: Callable[[Sequence[Group]], Scope],
    by_group: bool,
) -> Allocation:
    if not isinstance(templates, list | tuple) or not all(isinstance(each, Group) for each in templates):
        register(templates)  # It names what is wrong.
    counts: list[list[int]] = [[] for _ in templates]
    models = [
        replace(group, layers=_each_tensor(group.layers, partial(_one_slot, own)))
        for group, own in zip(templates, counts, strict=True)
    ]
    scope = register(models)
    device = _device(device)
    layout = scope.layout
    slots = [own[0] for own in counts]
    _check(layout, counts, device)
    operation = _AllocateOperation(scope, timeout_s, slots, device)
    if (result := Transfer(operation).result()).status is Status.OK:
        memories = [operation.granted[index][1] for index in range(len(slots))]
        for memory in memories:
            memory[:] = 0
    else:
        log.warning("the node cannot allocate the KV tensors, so pages will be copied: %s", result.detail)
        memories = [
            _zeros((count, spec.page_bytes), device) for count, spec in zip(slots, layout.specs, strict=True)
        ]
    groups = [
        replace(
            template, layers={number: group.layer_in(memory, number, slice(None)) for number in group.layers}
        )
        for template, group, memory in zip(templates, layout.groups, memories, strict=True)
    ]
    scope = register(groups)
    scope.layout.extents = {extent.spec.id: extent for extent, _ in operation.granted.values()}
    operation.granted.clear()
    allocation = Allocation(scope, by_group)
    allocation.layers = [layer for group in groups for layer in dict(group.layers).values()]
    return allocation


def _each_tensor(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {name: _each_tensor(each, change) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_each_tensor(each, change) for each in value]
    return change(value) if getattr(value, "shape", None) else value


def _one_slot(counts: list[int], template: Any) -> Any:
    counts.append(len(template))
    shape = (min(1, len(template)), *template.shape[1:])
    if isinstance(template, np.ndarray):
        return np.empty(shape, template.dtype)
    return template.new_empty(shape, device="cpu") if hasattr(template, "new_empty") else template


def _device(name: Any) -> Any:
    """None for the host."""
    if name is None or not (torch := sys.modules.get("torch")):
        if name not in (None, "cpu"):
            raise ValueError(f"tensors on {name} need torch templates")
        return None
    try:
        probe = torch.empty(0, device=name)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"device {name!r} cannot be used: {str(error).partition(chr(10))[0]}") from None
    return None if tensors.is_host_memory(probe) else probe.device


def _check(layout: Layout, counts: list[list[int]], device: Any) -> None:
    for index, (group, spec) in enumerate(zip(layout.groups, layout.specs, strict=True)):
        if len(set(counts[index])) > 1:
            raise ValueError(f"the templates of group {index} differ in slots: {sorted(set(counts[index]))}")
        start_byte = 0
        for number, layer in group.layers.items():
            for part in layer.values():
                if device is not None and isinstance(part.native_dtype, np.dtype):
                    raise ValueError(f"tensors on {device} need torch templates")
                if start_byte % part.raw.itemsize or spec.page_bytes % part.raw.itemsize:
                    raise ValueError(f"the {part.dtype} of layer {number} would be misaligned in its page")
                start_byte += part.page_bytes


def _zeros(shape: tuple[int, int], device: Any) -> Any:
    torch: Any = sys.modules.get("torch")
    return (
        np.zeros(shape, np.uint8) if device is None else torch.zeros(shape, dtype=torch.uint8, device=device)
    )
