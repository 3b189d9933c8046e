"""Handoffs in flight on one rank, and how the ranks of a server agree on the end of each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvrouterd_client import Status, Transfer


class Vote(NamedTuple):
    """One rank's outcome. The ranks go on only if none has an error and all have the same state."""

    error: str = ""
    state: object = None


@dataclass
class Handoff:
    """One rank's offer or take for one request."""

    request: Any
    name: str
    # None if it could not start. It then has a vote from the beginning.
    transfer: Transfer[Any] | None = None
    vote: Vote | None = None

    def stop(self) -> None:
        """On return nothing touches the request's pages. A frozen node does not delay it."""
        if self.transfer:
            self.transfer.cancel()
            self.transfer.result()


class Agreement:
    """A server's handoffs, by request id.

    `all_gather` returns every rank's value. `accept` checks a transfer that has succeeded, and returns the
    state that the ranks must share, or raises ValueError.
    """

    def __init__(self, all_gather: Callable[[Any], list[Any]], accept: Callable[[Any, Any], object]) -> None:
        self.handoffs: dict[int, Handoff] = {}
        self._all_gather = all_gather
        self._accept = accept
        # The engine may cancel on one rank alone, so the next round tells the others.
        self._cancelled: dict[int, Vote] = {}

    def start(self, request_id: int, handoff: Handoff, begin: Callable[[Any, str], Transfer[Any]]) -> None:
        """A failure to begin may be this rank's alone, so it becomes a vote and not an exception."""
        if request_id in self.handoffs:
            return
        try:
            handoff.transfer = begin(handoff.request, handoff.name)
        except (ValueError, LookupError) as error:
            handoff.vote = Vote(f"{Status.INVALID}: {error}")
        self.handoffs[request_id] = handoff

    def cancel(self, request_id: int) -> Handoff | None:
        if handoff := self.handoffs.pop(request_id, None):
            handoff.stop()
            self._cancelled[request_id] = Vote("the request was cancelled")
        return handoff

    def settle(self, wait: bool) -> list[tuple[int, Handoff, str]]:
        """A collective. Returns the handoffs that have ended, each with the same error, or none, everywhere.

        One rank's error ends a request at once, and the other ranks stop their transfers.
        """
        votes, self._cancelled = self._cancelled, {}
        for request_id, handoff in self.handoffs.items():
            if not handoff.vote and handoff.transfer and (wait or handoff.transfer.done()):
                handoff.vote = self._vote(handoff.request, handoff.transfer.result())
            if handoff.vote:
                votes[request_id] = handoff.vote
        ranks = self._all_gather(votes)
        ended = []
        for request_id in sorted(self.handoffs):
            error = _outcome([rank.get(request_id) for rank in ranks])
            if error is not None:
                handoff = self.handoffs.pop(request_id)
                handoff.stop()
                ended.append((request_id, handoff, error))
        return ended

    def _vote(self, request: Any, result: Any) -> Vote:
        if result.status != Status.OK:
            return Vote(f"{result.status}: {result.detail}")
        try:
            return Vote(state=self._accept(request, result))
        except (ValueError, LookupError) as error:
            return Vote(f"{Status.INVALID}: {error}")


def _outcome(votes: list[Vote | None]) -> str | None:
    """None while a rank has yet to vote, and empty for success."""
    for rank, vote in enumerate(votes):
        if vote and vote.error:
            return f"rank {rank}: {vote.error}"
    if None in votes:
        return None
    return "" if all(vote == votes[0] for vote in votes) else "the ranks differ in the draft's history"
