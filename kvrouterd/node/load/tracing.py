"""The spans of one load in a node, made by watching its state machine."""

from kvrouterd.node.load import messages as m
from kvrouterd.node.load.machine import LoadMachine, State, Terms
from kvrouterd.node.load.pieces import ClaimedPiece
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.routing.owners import OBJECT_STORE
from kvrouterd_client._protocol.generated import peer_pb2
from kvrouterd_client._protocol.spans import NO_SPAN, Span

_SHORTFALLS = {m.Shortfall.LACKS: "miss", m.Shortfall.BUSY: "busy", m.Shortfall.FAILED: "unavailable"}


class TracedMachine(LoadMachine):
    """The machine of a load that is traced. Other loads have the plain one, and so do no work for spans."""

    def __init__(self, terms: Terms, now_s: float, span: Span, memory: Memory) -> None:
        super().__init__(terms, now_s)
        self._span = span
        self._memory = memory
        # The span of the piece that is being acquired. It is dropped if no piece comes of that.
        self._acquiring = NO_SPAN
        self._has_pulled = False
        self._landing: dict[m.Piece, Span] = {}
        self._locating = NO_SPAN
        self._waiting = NO_SPAN

    def trace_pull(self, pull: peer_pb2.Pull) -> None:
        """Makes the transfer a child of the piece that is being acquired."""
        self._has_pulled = True
        pull.traceparent = self._acquiring.traceparent

    def step(self, event: m.Event, now_s: float) -> list[m.Instruction]:
        self._see_event(event)
        instructions = super().step(event, now_s)
        for instruction in instructions:
            self._see_instruction(instruction)
        return instructions

    def _see_event(self, event: m.Event) -> None:
        match event:
            case m.Acquired(ClaimedPiece() as piece):
                self._end_wait("ok")
                self._describe(piece, self._acquiring)
                self._landing[piece] = self._acquiring
            case m.Landed(piece, pages, shortfall) if piece in self._landing:
                span = self._landing.pop(piece)
                if isinstance(piece, ClaimedPiece):
                    span.set(bytes=pages * piece.shelf.page_bytes)
                    if (link := piece.batch.link) and link.transports:
                        span.set(transport=link.transports)
                # A copy from disk that fails has no shortfall, and no pages.
                status = _SHORTFALLS[shortfall] if shortfall else "ok" if pages else "unavailable"
                span.end(status, pages=pages)
            case m.OwnersFound():
                self._locating.end("unavailable" if event.failure else "ok", owners=len(event.owners))

    def _see_instruction(self, instruction: m.Instruction) -> None:
        match instruction:
            case m.Acquire():
                self._acquiring = self._span.child("node.source")
                self._has_pulled = False
            case m.Locate():
                self._end_wait("ok")
                self._locating = self._span.child("node.locate", "client")
            case m.WaitForSpace() if self._waiting is NO_SPAN and self.state is State.WAITING_FOR_SPACE:
                self._waiting = self._span.child("node.wait_for_space")
            case m.GiveUp(piece):
                self._landing.pop(piece, NO_SPAN).end("unavailable", pages=0)
            case m.Drop(piece):
                self._landing.pop(piece, NO_SPAN).end("cancelled", pages=0)
            case m.Stop():
                self._locating.end("cancelled")
                self._end_wait("cancelled")

    def _end_wait(self, status: str) -> None:
        self._waiting.end(status)
        self._waiting = NO_SPAN

    def _describe(self, piece: ClaimedPiece, span: Span) -> None:
        batch = piece.batch
        if batch.link:
            pulled_from = "object_store" if batch.link.incarnation == OBJECT_STORE else "peer"
            source = pulled_from if self._has_pulled else "shared"
            span.set(peer=batch.link.address)
        elif batch.origin is not None and self._memory.on_disk(batch.origin[:1]).any():
            source = "disk"
        else:
            source = "pool"
        span.rename(f"node.source.{source}")
        span.set(first_page=piece.first_page, asked_pages=piece.pages, band=piece.band)
        if piece.local:
            span.set(local_pages=len(piece.local.rows))
