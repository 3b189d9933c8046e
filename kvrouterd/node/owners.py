"""One load's choice among the nodes that hold its pages."""

import random
from collections.abc import Callable, Container
from dataclasses import dataclass

from kvrouterd_client._identity import Shard
from kvrouterd_client._wire import Flags, leading_true

# A link may have broken for a reason that is gone, so an owner gets a second one.
_ATTEMPTS_PER_OWNER = 2
# Added to the distance of pages on disk, since any node's memory is nearer.
DISK_STEPS = 3


@dataclass(eq=False, slots=True)
class Owner:
    """Another node, and which pages of one request the router says it holds."""

    incarnation: int
    address: str
    shard: Shard
    holds: Flags
    distance: int


class OwnerChoice:
    def __init__(self, is_suspect: Callable[[Owner], bool]) -> None:
        self.located = False
        # Only a hint's source or recent owners are known, so the router may name others.
        self.partial = False
        # Why a page that exists may not have come.
        self.failure: str | None = None
        self._owners: list[Owner] = []
        self._failures = dict[int, int]()
        self._is_suspect = is_suspect
        self._current: Owner | None = None

    @property
    def shunned(self) -> Container[int]:
        """Incarnations whose transfers this load does not wait on."""
        return self._failures

    def found(self, owners: list[Owner], partial: bool) -> None:
        self.partial, self._current = partial, None
        # Shuffled, so that the readers of a hot prefix spread over its owners.
        self._owners, self.located = random.sample(owners, len(owners)) if len(owners) > 1 else owners, True

    def best(self, page: int) -> Owner | None:
        if len(self._owners) == 1 and not self._failures:
            return self._owners[0] if self._owners[0].holds[page] else None
        if not (self._current and self._current.holds[page]):
            self._current = min(
                self._candidates(page),
                key=lambda owner: (
                    self._failures.get(owner.incarnation, 0),
                    self._is_suspect(owner),
                    owner.distance,
                    -leading_true(owner.holds[page:]),
                ),
                default=None,
            )
        return self._current

    def has_alternative(self, page: int, incarnation: int) -> bool:
        """Whether giving up on one owner would leave another that has not failed."""
        return (
            not self.located
            or self.partial
            or any(
                owner.incarnation != incarnation and owner.incarnation not in self._failures
                for owner in self._candidates(page)
            )
        )

    def lacks(self, incarnation: int, page: int) -> None:
        for owner in self._owners:
            if owner.incarnation == incarnation:
                owner.holds[page : page + 1] = False

    def failed(self, incarnation: int, cause: str) -> None:
        self._failures[incarnation] = self._failures.get(incarnation, 0) + 1
        self.failure, self._current = cause, None
        self.located &= not self.partial

    def _candidates(self, page: int) -> list[Owner]:
        return [
            owner
            for owner in self._owners
            if owner.holds[page] and self._failures.get(owner.incarnation, 0) < _ATTEMPTS_PER_OWNER
        ]
