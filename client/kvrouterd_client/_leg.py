"""The part of a transfer that concerns one shelf."""

from dataclasses import dataclass

from kvrouterd_client._copying import CopyPlan
from kvrouterd_client._identity import ShelfSpec
from kvrouterd_client._wire import Integers


@dataclass(frozen=True, eq=False)
class Leg:
    spec: ShelfSpec
    plan: CopyPlan
    hashes: list[bytes]
    slots: Integers
    # The number of each band's first layer.
    first_layers: list[int]
