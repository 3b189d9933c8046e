"""What this node's connectors have said of their engines."""

from collections.abc import Callable, Mapping

from kvrouterd_client._protocol.engines import check_report
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.generated.status_pb2 import ListEnginesResponse


class Connectors:
    """Each session's latest report. The newest comes last."""

    def __init__(self, load_by_session: Mapping[object, float]) -> None:
        self._load_by_session = load_by_session
        self._reports: dict[object, common_pb2.EngineReport] = {}
        self._has_had_any = False
        # Those that never report too, such as a released connector's.
        self._sessions: set[object] = set()
        self.watchers: list[Callable[[], None]] = []

    @property
    def reports(self) -> list[common_pb2.EngineReport]:
        return list(self._reports.values())

    @property
    def have_all_gone(self) -> bool:
        return self._has_had_any and not self._sessions

    def add(self, session: object) -> None:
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

    def forget(self, session: object) -> None:
        self._sessions.discard(session)
        if self._reports.pop(session, None) or self.have_all_gone:
            self._changed()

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
