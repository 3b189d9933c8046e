"""An engine's registered tensors, and the operations on them."""

from collections.abc import Sequence
from typing import Any

from kvrouterd_client._arguments import check_slots, integers, seconds
from kvrouterd_client._connection import Connection
from kvrouterd_client._copying import CopyPlan
from kvrouterd_client._identity import ShelfSpec
from kvrouterd_client._layout import Layout
from kvrouterd_client._leg import Leg
from kvrouterd_client._loading import Loading
from kvrouterd_client._looking import Looking
from kvrouterd_client._results import Result
from kvrouterd_client._storing import Storing
from kvrouterd_client._transfer import Load, Transfer
from kvrouterd_client._wire import check_hashes

DEFAULT_TIMEOUT_S = 5.0


class Cache:
    """Made by `Client.register`. Thread-safe.

    `hashes` names consecutive pages of one prompt, and `slots` gives each page's index along the tensors'
    first axis. Misuse raises ValueError or IndexError at once. Any other failure is a short result.
    """

    def __init__(self, client: object, connection: Connection, spec: ShelfSpec, layout: Layout) -> None:
        self._client, self._connection, self._spec, self._layout = client, connection, spec, layout
        self._plan = CopyPlan(layout)

    def store(self, hashes: Sequence[bytes], slots: Any, timeout: float = DEFAULT_TIMEOUT_S) -> Transfer:
        """Copies the pages that the node lacks. The result counts the leading pages that it now holds."""
        leg = self._leg(hashes, slots, written=False)
        operation = Storing(self._connection, seconds("timeout", timeout), self._client, leg)
        operation.start()
        return Transfer(operation)

    def lookup(self, hashes: Sequence[bytes], timeout: float = DEFAULT_TIMEOUT_S) -> Result:
        """Counts the leading pages that exist anywhere. It claims nothing, so a load may find fewer."""
        return self.start_lookup(hashes, timeout).result()

    def start_lookup(self, hashes: Sequence[bytes], timeout: float = DEFAULT_TIMEOUT_S) -> Transfer:
        """`lookup`, without blocking."""
        operation = Looking(
            self._connection, seconds("timeout", timeout), self._client, self._spec, check_hashes(hashes)
        )
        operation.start()
        return Transfer(operation)

    def load(
        self,
        hashes: Sequence[bytes],
        slots: Any,
        timeout: float = DEFAULT_TIMEOUT_S,
        keep: bool | None = None,
        layerwise: bool = False,
    ) -> Load:
        """Fills the slots from this node and its peers. Slots past the result's `pages` are undefined.

        `keep` says whether fetched pages stay on this node; with None, they stay if that evicts nothing.
        `layerwise` delivers the first layers of every page first, for `Load.wait_layer`.
        """
        if not self._layout.writable:
            raise ValueError("cannot load into tensors that are read-only or broadcast")
        if keep not in (None, True, False):
            raise ValueError(f"keep must be True, False or None, not {keep!r}")
        operation = Loading(
            self._connection,
            seconds("timeout", timeout),
            self._client,
            self._leg(hashes, slots, written=True),
            len(self._layout.layers),
            None if keep is None else bool(keep),
            bool(layerwise),
        )
        operation.start()
        return Load(operation)

    def _leg(self, hashes: Sequence[bytes], slots: Any, written: bool) -> Leg:
        hashes, slots = check_hashes(hashes), integers("slots", slots)
        if len(hashes) != len(slots):
            raise ValueError(f"got {len(hashes)} hashes but {len(slots)} slots")
        check_slots(slots, self._layout.slots, written)
        return Leg(self._spec, self._plan, hashes, slots, [band.start for band in self._layout.bands])
