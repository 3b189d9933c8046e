"""Writes Match's answer. A protobuf call for each of a thousand nodes would take most of the time."""

import numpy as np

from kvrouterd.router.holder_table import DISK, ENGINE, GPU, HOST, LAYERS
from kvrouterd.router.holdings import Holdings
from kvrouterd.router.matches import count_pages
from kvrouterd.router.roster import Roster
from kvrouterd_client._protocol import kernel
from kvrouterd_client._protocol.generated import router_pb2
from kvrouterd_client._protocol.wire import Integers

_PREFIXES = router_pb2.Prefixes.PREFIXES_FIELD_NUMBER
_ENGINE_PREFIXES = router_pb2.Prefixes.ENGINE_PREFIXES_FIELD_NUMBER


def prefixes_of(roster: Roster, holdings: Holdings) -> bytes:
    """A serialized Prefixes message."""
    cuts, layers = holdings.cuts, holdings.layers
    counts = count_pages(layers.reshape(-1, layers.shape[2]), cuts)
    leading, in_all = counts.reshape(2, len(LAYERS), len(roster.slots))
    best_engine, engines = np.zeros(len(roster.slots), np.int64), b""
    if len(holdings.engine_slots):
        pages = count_pages(holdings.engine_rows, cuts)[0]
        np.maximum.at(best_engine, holdings.engine_slots, pages)
        chosen = pages.nonzero()[0]
        numbers = np.array([holdings.engine_numbers, pages]).T.take(chosen, 0)
        engines = node_entries(_ENGINE_PREFIXES, roster.names, holdings.engine_slots.take(chosen), numbers)
    # In the order of a Prefix's fields.
    columns = np.array([best_engine, leading[HOST], in_all[ENGINE], leading[GPU], leading[DISK]])
    slots = in_all[ENGINE].nonzero()[0]
    nodes = node_entries(_PREFIXES, roster.names, slots, columns.T.take(slots, 0))
    fleet_pages = count_pages(np.bitwise_or.reduce(layers[DISK], keepdims=True), cuts).item(0)
    return b"".join([router_pb2.Prefixes(fleet_pages=fleet_pages).SerializeToString(), nodes, engines])


def node_entries(field: int, names: list[bytes], slots: Integers, numbers: Integers) -> bytes:
    """One repeated field of a serialized Prefixes, with an entry for each distinct row of `numbers`."""
    if kernel.INSTRUCTION_SETS:
        return kernel.extension.node_entries(field, names, slots, numbers)
    alike: dict[tuple[int, ...], list[bytes]] = {}
    for slot, row in zip(slots.tolist(), map(tuple, numbers.tolist()), strict=True):
        alike.setdefault(row, []).append(names[slot])
    message = router_pb2.Prefixes()
    entries = message.prefixes if field == _PREFIXES else message.engine_prefixes
    fields = (router_pb2.Prefix if field == _PREFIXES else router_pb2.EnginePrefix).DESCRIPTOR.fields[1:]
    field_names = [each.name for each in fields]
    for row, nodes in alike.items():
        entries.add(**dict(zip(field_names, row, strict=True))).MergeFromString(b"".join(nodes))
    return message.SerializeToString()
