"""A load's decisions, as a state machine with no I/O, clock or threads.

The load makes one pass over its pages, or one for each band if it is layer-wise. Pieces are acquired ahead,
in order, delivered as they land, and held until the receiver releases them. When a piece comes up short,
those after it are dropped, and the load goes on from there with the next owner.
"""

import math
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

from kvrouterd.node.load import messages as m
from kvrouterd.node.load.messages import Obstacle, Piece, Shortfall
from kvrouterd.node.load.owner_choice import OwnerChoice
from kvrouterd_client._protocol.generated import common_pb2

WINDOW_PIECES = 3
# How long a load waits on a silent owner while another has the pages, and for space in the pool.
_PATIENCE_S = 0.5
_BUSY_RETRY_S = 0.05
# A load gives a busy owner this much of its timeout, so that the cause reaches the client in time.
_BUSY_SHARE = 0.9
# A layer-wise load gives it less, since its later bands of the earlier pages have yet to come.
_LAYERWISE_BUSY_SHARE = 0.5
# The event loop's timers are this coarse.
_TICK_S = 0.001


class State(Enum):
    """What the load is waiting for."""

    LOCATING = auto()
    RUNNING = auto()
    WAITING_FOR_SPACE = auto()
    WAITING_FOR_CLIENT = auto()
    # It acquires no more, and the receiver still has pieces.
    DRAINING = auto()
    CLOSED = auto()


@dataclass(frozen=True, slots=True)
class Terms:
    """What a load is asked to do."""

    pages: int
    # The number of bands for a layer-wise load, and otherwise 1.
    passes: int
    timeout_s: float
    # A claim's receiver holds every piece until it closes, so those do not fill the window.
    is_claim: bool = False
    # Such a receiver can fail to pass a piece on, so the load ends only when it has confirmed each.
    confirms: bool = False


class LoadMachine:
    """One request to deliver a prefix's pages to a receiver. It alone decides how the load ends."""

    def __init__(self, terms: Terms, now_s: float) -> None:
        self.terms = terms
        self.state = State.RUNNING
        # When it next needs a Tick, if no other event comes.
        self.wake_at_s = math.inf
        self._deadline_s = now_s + terms.timeout_s
        self._owners = OwnerChoice()
        # The next piece to acquire.
        self._band = 0
        self._page = 0
        # Pages from this one on are out of reach, for the reason that `_outcome` gives.
        self._end_page = terms.pages
        self._outcome: tuple[common_pb2.Status, str] = common_pb2.STATUS_OK, ""
        # Acquired and not yet delivered, in order. The value is None until the piece has landed.
        self._ahead: dict[Piece, m.Landed | None] = {}
        # Delivered and not yet released, and delivered and not yet confirmed.
        self.lent: deque[Piece] = deque()
        self._unsent: deque[Piece] = deque()
        self._delivered_pages = 0
        self._has_ended = False
        # The answer to the last Acquire, until something happens that could change it.
        self._refusal: m.Refused | None = None
        # When it stops waiting for a lower tier, and for a full pool. None while it is not waiting.
        self._evict_at_s: float | None = None
        self._full_at_s: float | None = None
        self._is_first_in_line = False
        # Set while the next page's owner is busy: when to ask again, and the cause.
        self._busy: tuple[float, str] | None = None
        self._instructions: list[m.Instruction] = []

    @property
    def is_acquiring(self) -> bool:
        return self.state is not State.DRAINING and self.state is not State.CLOSED

    def will_acquire(self, band: int, page: int) -> bool:
        return self.is_acquiring and page < self._end_page and (band, page) >= (self._band, self._page)

    def step(self, event: m.Event, now_s: float) -> list[m.Instruction]:
        """Raises ValueError for a release that has no piece."""
        self._instructions = []
        if self.state is not State.CLOSED:
            self._apply(event, now_s)
        if self.is_acquiring:
            self._advance(now_s)
        if self.state is State.DRAINING and not self._unsent:
            self._end(self._outcome[0], self._end_page, self._outcome[1])
        return self._instructions

    def _apply(self, event: m.Event, now_s: float) -> None:
        match event:
            case m.Acquired(piece):
                self._ahead[piece] = None
                self._page += piece.pages
                self._evict_at_s = self._full_at_s = None
            case m.Landed(piece) if piece in self._ahead:
                self._ahead[piece] = event
                self._refusal = None
            case m.Tick():
                # A load that waits for a full pool is woken by the queue, and only that renews its patience.
                if not (self.state is State.WAITING_FOR_SPACE and self._full_at_s):
                    self._refusal = None
            case m.Released():
                if not self.lent:
                    raise ValueError("a release came with no chunk to release")
                self._instructions.append(m.Drop(self.lent.popleft()))
                self._refusal = None
            case m.Closed(has_lapsed):
                self._close(has_lapsed)
            case m.OwnersFound() if self.is_acquiring:
                self._owners.found(event)
                self.state = State.RUNNING
                self._refusal = None
            case m.Refused():
                self._note_refusal(event)
            case m.SpaceChanged(is_spilling):
                if self._evict_at_s and not is_spilling:
                    self._evict_at_s = now_s
                self._refusal = None
            case m.OwnerSilent(piece) if piece is next(iter(self._ahead), None) and not self._ahead[piece]:
                self._judge_silence(event)
            case m.Sent():
                self._unsent.popleft()
            case m.FoundCorrupt(page):
                self._stop(page, common_pb2.STATUS_CORRUPT, f"page {page} did not match its checksum")
                self._unsent.clear()

    def _advance(self, now_s: float) -> None:
        """Does all that can be done now, and then says what it waits for."""
        while self.state is not State.LOCATING:
            if self._page >= self._end_page and self._band + 1 < self.terms.passes:
                self._band += 1
                self._page = 0
            has_more = self._page < self._end_page
            if has_more and self._may_acquire(now_s):
                may_evict = self._evict_at_s is not None and _is_due(self._evict_at_s, now_s)
                owner = self._owners.best(self._page)
                self._instructions.append(m.Acquire(self._band, self._page, self._end_page, owner, may_evict))
                return
            if self._ahead:
                if not (landed := next(iter(self._ahead.values()))):
                    self.state = State.RUNNING
                    break
                self._deliver(landed, now_s)
            elif not has_more:
                self._stop(self._end_page, *self._outcome)
                return
            elif self._wait_out(now_s):
                break
        self._set_alarm(now_s)

    def _may_acquire(self, now_s: float) -> bool:
        held_pieces = len(self._ahead) + (0 if self.terms.is_claim else len(self.lent))
        is_backing_off = self._busy is not None and not _is_due(self._busy[0], now_s)
        return held_pieces < WINDOW_PIECES and not self._refusal and not is_backing_off

    def _deliver(self, landed: m.Landed, now_s: float) -> None:
        piece = landed.piece
        del self._ahead[piece]
        if landed.pages:
            self._busy = None
        if landed.pages < piece.pages:
            page = piece.first_page + landed.pages
            if landed.shortfall is Shortfall.FAILED:
                self._owners.failed(landed.owner, landed.cause)
            elif landed.shortfall is Shortfall.LACKS:
                self._owners.lacks(landed.owner, page)
            elif landed.shortfall is Shortfall.BUSY:
                self._owners.was_busy(landed.owner)
                self._busy = now_s + _BUSY_RETRY_S, landed.cause
            self._rewind(piece.band, page)
        if not landed.pages:
            self._instructions.append(m.Drop(piece))
            return
        piece.pages = landed.pages
        self.lent.append(piece)
        if self.terms.confirms:
            self._unsent.append(piece)
        if piece.band == self.terms.passes - 1:
            self._delivered_pages += piece.pages
        self._instructions.append(m.Deliver(piece))

    def _note_refusal(self, refusal: m.Refused) -> None:
        self._refusal = refusal
        # Any release renews a load's patience with a full pool, until it is the first in line.
        if refusal.obstacle is not Obstacle.POOL_FULL or not self._is_first_in_line:
            self._full_at_s = None
        self._is_first_in_line = refusal.is_first

    def _wait_out(self, now_s: float) -> bool:
        """With nothing ahead, picks what to wait for. Returns False if it cut the load short instead."""
        refusal = self._refusal
        if refusal is None:
            give_up_at_s = self._deadline_s - (1 - _LAYERWISE_BUSY_SHARE) * self.terms.timeout_s
            if self._busy and self._band + 1 < self.terms.passes and _is_due(give_up_at_s, now_s):
                self._cut_short(common_pb2.STATUS_UNAVAILABLE, self._busy[1])
                return False
            self.state = State.RUNNING if self._busy else State.WAITING_FOR_CLIENT
        elif refusal.obstacle is Obstacle.NO_SOURCE:
            if not self._owners.may_be_more:
                self._cut_short(*self._owners.explain_none(self._page))
                return False
            self.state = State.LOCATING
            self._instructions.append(m.Locate())
        elif refusal.obstacle is Obstacle.SPILLING:
            self.state = State.WAITING_FOR_SPACE
            if self._evict_at_s is None:
                self._evict_at_s = now_s + self._patience_s(1 / 4)
                self._instructions.append(m.WaitForSpace(is_blocked=False))
        elif refusal.obstacle is Obstacle.SLOTS_BUSY:
            self.state = State.RUNNING
        elif self.lent and not self.terms.is_claim:
            # The receiver's next release frees the space.
            self.state = State.WAITING_FOR_CLIENT
            self._full_at_s = None
        elif refusal.could_fit and not (self._full_at_s and _is_due(self._full_at_s, now_s)):
            self.state = State.WAITING_FOR_SPACE
            self._full_at_s = self._full_at_s or now_s + self._patience_s(1 / 2)
            self._instructions.append(m.WaitForSpace(is_blocked=True))
        else:
            self._cut_short(common_pb2.STATUS_FULL, refusal.cause)
            return False
        return True

    def _set_alarm(self, now_s: float) -> None:
        """Ends a waiting load whose time is up, or else says when to look again."""
        deadline_s = self._deadline_s - (1 - _BUSY_SHARE) * self.terms.timeout_s * bool(self._busy)
        if not _is_due(deadline_s, now_s):
            self.wake_at_s = min(deadline_s, now_s + max(_TICK_S, self._patience_s(1 / 3) / 4))
            for at_s in (self._evict_at_s, self._full_at_s, self._busy[0] if self._busy else None):
                if at_s and not _is_due(at_s, now_s):
                    self.wake_at_s = min(self.wake_at_s, at_s)
        elif self._busy:
            self._stop(self._delivered_pages, common_pb2.STATUS_UNAVAILABLE, self._busy[1])
        else:
            self._stop(self._delivered_pages, common_pb2.STATUS_TIMEOUT, self._explain_timeout())

    def _judge_silence(self, event: m.OwnerSilent) -> None:
        """Goes on with another owner, though UCX may hold the piece's buffers for a while yet."""
        piece = event.piece
        patience_s = self._patience_s(1 / 3)
        cause = event.failure
        if (
            not cause
            and event.silent_s >= patience_s
            and self._owners.has_other(piece.first_page, event.owner)
        ):
            cause = f"peer {event.address}: no progress for {patience_s:.2g} s"
        if cause:
            self._instructions.append(m.GiveUp(piece))
            self._owners.failed(event.owner, cause)
            self._rewind(piece.band, piece.first_page)

    def _rewind(self, band: int, page: int) -> None:
        self._band = band
        self._page = page
        self._refusal = None
        self._instructions += map(m.Drop, self._ahead)
        self._ahead.clear()

    def _cut_short(self, status: common_pb2.Status, detail: str) -> None:
        """Gives up on the next page and those after it. Later passes still deliver the pages before."""
        self._end_page = self._page
        self._outcome = status, detail
        self._refusal = self._busy = self._full_at_s = None

    def _stop(self, pages: int, status: common_pb2.Status, detail: str) -> None:
        if self.is_acquiring:
            self._instructions.append(m.Stop())
            self._rewind(self._band, self._page)
        self.state = State.DRAINING
        self.wake_at_s = math.inf
        self._end_page = pages
        self._outcome = status, detail

    def _end(self, status: common_pb2.Status, pages: int, detail: str) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._instructions.append(m.End(status, pages, detail))

    def _close(self, has_lapsed: bool) -> None:
        self._stop(self._end_page, *self._outcome)
        if has_lapsed:
            unsent_pages = sum(piece.pages for piece in self._unsent if piece.band == self.terms.passes - 1)
            self._end(
                common_pb2.STATUS_TIMEOUT, self._delivered_pages - unsent_pages, self._explain_timeout()
            )
        self._instructions += map(m.Drop, self.lent)
        self.lent.clear()
        self.state = State.CLOSED

    def _explain_timeout(self) -> str:
        return self._owners.failure or f"not done in {self.terms.timeout_s:g} s"

    def _patience_s(self, share_of_timeout: float) -> float:
        return min(_PATIENCE_S, share_of_timeout * self.terms.timeout_s)


def _is_due(at_s: float, now_s: float) -> bool:
    return at_s - now_s < _TICK_S
