"""One load's choice among the nodes that hold its pages."""

from kvrouterd.node.load.messages import OwnersFound
from kvrouterd.node.routing.owners import Owner
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.wire import leading_true

# A link may have broken for a reason that is gone, so an owner gets a second one.
_ATTEMPTS_PER_OWNER = 2


class OwnerChoice:
    """Stays with one owner while it delivers, and otherwise takes the nearest that has not failed."""

    def __init__(self) -> None:
        # True until the router has been asked.
        self.may_be_more = True
        # Why a page that exists may not have come.
        self.failure = ""
        self._difference = ""
        self._owners: list[Owner] = []
        # Busy owners from a guess or a hint, until the router has named any others.
        self._set_aside: list[Owner] = []
        self._current: Owner | None = None
        # By incarnation.
        self._failures: dict[int, int] = {}
        self._busy_answers: dict[int, int] = {}

    def found(self, event: OwnersFound) -> None:
        self.may_be_more = event.is_partial
        self.failure = event.failure or self.failure
        self._difference = event.difference
        named = {owner.incarnation for owner in event.owners}
        self._owners = event.owners + [owner for owner in self._set_aside if owner.incarnation not in named]
        self._set_aside = []
        self._current = None

    def best(self, page: int) -> Owner | None:
        if not (self._current and self._current.holds[page]):
            candidates = self._candidates(page)
            if len(candidates) > 1:
                candidates.sort(key=lambda owner: self._rank(owner, page))
            self._current = candidates[0] if candidates else None
        return self._current

    def has_other(self, page: int, incarnation: int) -> bool:
        """Whether giving up on one owner could leave another that has not failed."""
        return self.may_be_more or any(
            owner.incarnation != incarnation and owner.incarnation not in self._failures
            for owner in self._candidates(page)
        )

    def lacks(self, incarnation: int, page: int) -> None:
        for owner in self._owners:
            if owner.incarnation == incarnation:
                owner.holds[page : page + 1] = False

    def was_busy(self, incarnation: int) -> None:
        """A busy owner may be asked any number of times, but any other is asked first."""
        self._busy_answers[incarnation] = self._busy_answers.get(incarnation, 0) + 1
        self._current = None
        if self.may_be_more:
            self._set_aside += [owner for owner in self._owners if owner.incarnation == incarnation]
            self._owners = [owner for owner in self._owners if owner.incarnation != incarnation]

    def failed(self, incarnation: int, cause: str) -> None:
        self._failures[incarnation] = self._failures.get(incarnation, 0) + 1
        self.failure = cause
        self._current = None
        # After a guess or a hint has let the load down, the router is asked.
        if self.may_be_more:
            self._owners = []

    def explain_none(self, page: int) -> tuple[common_pb2.Status, str]:
        if self.failure:
            return common_pb2.STATUS_UNAVAILABLE, self.failure
        return common_pb2.STATUS_MISS, (not page and self._difference) or f"no node holds page {page}"

    def _candidates(self, page: int) -> list[Owner]:
        return [
            owner
            for owner in self._owners
            if owner.holds[page] and self._failures.get(owner.incarnation, 0) < _ATTEMPTS_PER_OWNER
        ]

    def _rank(self, owner: Owner, page: int) -> tuple[int, ...]:
        return (
            self._failures.get(owner.incarnation, 0),
            self._busy_answers.get(owner.incarnation, 0),
            owner.is_suspect,
            owner.distance,
            -leading_true(owner.holds[page:]),
        )
