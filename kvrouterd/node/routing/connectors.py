"""What this node's connectors have said of their engines."""

from collections.abc import Callable, Mapping
from typing import Protocol

from kvrouterd.serving.models import is_internal, without_revision
from kvrouterd_client._protocol.engines import check_report
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.generated.status_pb2 import ListEnginesResponse
from kvrouterd_client._protocol.identity import ShelfSpec


class Session(Protocol):
    @property
    def specs(self) -> list[ShelfSpec]:
        """The shelves that it has registered."""


class Connectors:
    """Each session's latest report. The newest comes last."""

    def __init__(self, load_by_session: Mapping[object, float]) -> None:
        self._load_by_session = load_by_session
        self._reports: dict[object, common_pb2.EngineReport] = {}
        self._has_had_any = False
        # Those that never report too, such as a released connector's.
        self._sessions: set[Session] = set()
        self.has_had_session = False
        self.watchers: list[Callable[[], None]] = []

    @property
    def reports(self) -> list[common_pb2.EngineReport]:
        return list(self._reports.values())

    @property
    def have_all_gone(self) -> bool:
        return self._has_had_any and not self._sessions

    def add(self, session: Session) -> None:
        self.has_had_session = True
        were_gone = self.have_all_gone
        self._sessions.add(session)
        if were_gone:
            self._changed()

    def report(self, session: object, report: common_pb2.EngineReport) -> None:
        check_report(report)
        self._reports.pop(session, None)
        # Copied, since a submessage keeps its whole request in memory.
        self._reports[session] = common_pb2.EngineReport.FromString(report.SerializeToString())
        self._has_had_any = True
        self._changed()

    def forget(self, session: Session) -> None:
        self._sessions.discard(session)
        if self._reports.pop(session, None) or self.have_all_gone:
            self._changed()

    @property
    def sessions(self) -> list[Session]:
        return list(self._sessions)

    def count_unreported_engines(self) -> int:
        """Clients that have a model, and are not a worker of an engine that has reported it."""
        reported = {(without_revision(each.model), each.tenant) for each in self._reports.values()}
        return sum(
            any(
                (without_revision(spec.identity.get("model", "")), spec.identity.get("tenant", ""))
                not in reported
                for spec in session.specs
                if not is_internal(spec.identity)
            )
            for session in self._sessions
            if session not in self._reports
        )

    def listed(self) -> list[ListEnginesResponse.Connector]:
        return [
            ListEnginesResponse.Connector(
                report=report, busy_requests=int(self._load_by_session.get(session, 0))
            )
            for session, report in self._reports.items()
        ]

    def _changed(self) -> None:
        for watcher in self.watchers:
            watcher()
