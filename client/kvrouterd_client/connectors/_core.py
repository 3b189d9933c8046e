"""What every engine connector has: settings, statistics, and the transfers of its requests."""

import difflib
import logging
import threading
import time
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

from kvrouterd_client import Client, Result, Status, Transfer

log = logging.getLogger("kvrouterd_client")

Key = TypeVar("Key", bound=Hashable)

_WARNING_INTERVAL_S = 30.0
_MAX_TIMEOUT_S = 3600


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The operator's options, under the same names in every engine. Times are in seconds."""

    address: str = ""
    model: str = ""
    revision: str = ""
    tenant: str = ""
    lookup_timeout: float = 0.5
    load_timeout: float = 5.0
    store_timeout: float = 10.0
    handoff_timeout: float = 60.0
    keep: bool | None = None
    layerwise: bool = False

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None, ignore: Collection[str] = ()) -> "Settings":
        """`ignore` names the keys that the engine, or one connector alone, keeps in the same mapping."""
        defaults = {field.name: field.default for field in fields(cls)}
        chosen = {name: value for name, value in (options or {}).items() if name not in ignore}
        for name, value in chosen.items():
            if name not in defaults:
                close = difflib.get_close_matches(name, defaults, n=1)
                advice = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(defaults)}"
                raise ValueError(f"kvrouterd has no option {name!r}: {advice}")
            if expected := _expected(defaults[name], value):
                raise ValueError(f"the kvrouterd option {name!r} must be {expected}, not {value!r}")
        return cls(**chosen)

    def connect(self) -> Client:
        return Client(self.address) if self.address else Client()


def _expected(default: object, value: Any) -> str | None:
    if isinstance(default, str):
        return None if isinstance(value, str) else "a string"
    if isinstance(default, float):
        is_valid = type(value) in (int, float) and 0 < value <= _MAX_TIMEOUT_S
        return None if is_valid else f"a number of seconds, above 0 and at most {_MAX_TIMEOUT_S}"
    return None if isinstance(value, bool) or value is default else "true or false"


class Statistics:
    """Thread-safe counters, named `<operation>_pages` and `<operation>_<status>`, as in `load_timeout`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: Counter[str] = Counter()
        self._taken: Counter[str] = Counter()
        self._warned_s: dict[str, float] = {}

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._totals[name] += amount

    def record(self, operation: str, result: Result) -> None:
        """Counts an ended operation, and logs a failure of each kind now and then."""
        name = f"{operation}_{result.status}"
        self.count(name)
        self.count(f"{operation}_pages", result.pages)
        if result.status in (Status.OK, Status.MISS, Status.CANCELLED):
            return
        now_s = time.monotonic()
        if now_s - self._warned_s.get(name, -_WARNING_INTERVAL_S) >= _WARNING_INTERVAL_S:
            self._warned_s[name] = now_s
            log.warning("a kvrouterd %s ended as %s: %s", operation, result.status, result.detail)

    def totals(self) -> dict[str, int]:
        with self._lock:
            return dict(self._totals)

    def take(self) -> dict[str, int]:
        """What was counted since the last call."""
        with self._lock:
            new, self._taken = self._totals - self._taken, self._totals.copy()
        return dict(new)


class Tracker(Generic[Key]):
    """Transfers of one kind that are in flight, by request or job. For one thread.

    A key stays until `pop_ended` has returned it, also after `cancel` or `wait`.
    """

    def __init__(self, operation: str, statistics: Statistics) -> None:
        self._operation, self._statistics = operation, statistics
        self._transfers: dict[Key, list[Transfer[Any]]] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._transfers

    def __len__(self) -> int:
        return len(self._transfers)

    def add(self, key: Key, *transfers: Transfer[Any]) -> None:
        self._transfers.setdefault(key, []).extend(transfers)

    def has_ended(self, key: Key) -> bool:
        return all(transfer.done() for transfer in self._transfers[key])

    def pop_ended(self) -> dict[Key, list[Any]]:
        """The results of each key whose transfers have all ended, in the order added. It does not block."""
        return {key: self.pop(key) for key in list(filter(self.has_ended, self._transfers))}

    def pop(self, key: Key) -> list[Any]:
        """Waits for a key's results, and forgets it."""
        results = [transfer.result() for transfer in self._transfers.pop(key, ())]
        for result in results:
            self._statistics.record(self._operation, result)
        return results

    def cancel(self, key: Key | None = None) -> None:
        """Asks a key's transfers, or all, to end. Their slots are in use until they have."""
        for transfer in self._of(key):
            transfer.cancel()

    def wait(self, key: Key | None = None) -> None:
        """On return, nothing touches the slots of a key's transfers, or of any."""
        for transfer in self._of(key):
            transfer.result()

    def _of(self, key: Key | None) -> list[Transfer[Any]]:
        if key is not None:
            return self._transfers.get(key, [])
        return [transfer for each in self._transfers.values() for transfer in each]
