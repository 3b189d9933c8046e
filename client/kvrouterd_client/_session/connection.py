"""A client's threads, and its current session."""

import atexit
import logging
import os
import threading
import time
import weakref

from kvrouterd_client._copy import pinning
from kvrouterd_client._copy.plan import cpu_kernel_name
from kvrouterd_client._protocol.endpoint import Endpoint
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.results import Status
from kvrouterd_client._session.deadlines import Deadlines
from kvrouterd_client._session.session import Registered, Session
from kvrouterd_client._session.workers import Workers

log = logging.getLogger("kvrouterd_client")

_EXIT_WAIT_S = 5.0
_FIRST_RETRY_S = 0.05
_LONGEST_RETRY_S = 2.0
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    """A client's way to its node.

    It reconnects when an operation needs it to, so a client whose node is down costs nothing while idle.
    One that has reported an engine also retries by itself, since no gateway would send that engine a request.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._registered = Registered(kernels={cpu_kernel_name()})
        self.deadlines = Deadlines()
        self.workers = Workers()
        self._endpoint = endpoint
        self._process_id = os.getpid()
        self._lock = threading.RLock()
        self._closed = self._warned = False
        self._retry_s = _FIRST_RETRY_S
        # Of failed sessions, whose last copies may still be running.
        self._earlier_threads: list[threading.Thread] = []
        self._session = self._new_session()
        _connections.add(self)

    @property
    def uses_devices(self) -> bool:
        return bool(self._registered.devices)

    @property
    def latest_session(self) -> Session:
        return self._session

    def session(self) -> Session:
        if os.getpid() != self._process_id:
            raise ValueError("this client was made before a fork: make a new one in the child process")
        with self._lock:
            if self._session.failure and not self._closed:
                self._earlier_threads = [each for each in self._threads() if each.is_alive()]
                self._session = self._new_session()
            return self._session

    def report_engine(self, report: common_pb2.EngineReport) -> None:
        """Later sessions repeat it."""
        with self._lock:
            if report == self._registered.engine:
                return
            session = self.session()
            self._registered.engine = report
            session.send(0, engine=report)
        if self._warned:
            self._retry_later()

    def report_load(self, requests: int) -> None:
        self._registered.busy_requests = requests
        self.session().send_if_room(busy_requests=requests)

    def close(self) -> list[threading.Thread]:
        """Returns the sessions' threads, which end when no operation touches any tensor."""
        if os.getpid() == self._process_id:
            with self._lock:
                self._closed = True
            self._session.close("the client is closed", Status.CANCELLED)
            self.deadlines.close()
            self.workers.close()
        return self._threads()

    def _new_session(self) -> Session:
        return Session(self._endpoint, self.workers, self._registered, self._on_change)

    def _threads(self) -> list[threading.Thread]:
        return [*self._earlier_threads, self._session.thread]

    def _retry_later(self) -> None:
        self.deadlines.add(time.monotonic() + self._retry_s, self._retry)

    def _retry(self) -> None:
        if self._warned:
            self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)
            self._retry_later()
            self.session()

    def _on_change(self, failure: str | None) -> None:
        if failure and not self._warned:
            log.warning("the KV cache will miss until its node is back: %s", failure)
        elif not failure and self._warned:
            log.warning("node %s is back", self._endpoint)
        self._warned = failure is not None
        if not failure:
            self._retry_s = _FIRST_RETRY_S
        elif self._registered.engine:
            self._retry_later()


@atexit.register
def _end_device_calls() -> None:
    """A thread that is still inside torch when the interpreter ends would abort the process."""
    pinning.exiting.set()
    deadline_s = time.monotonic() + _EXIT_WAIT_S
    for connection in [each for each in _connections if each.uses_devices]:
        for thread in connection.close():
            thread.join(max(0, deadline_s - time.monotonic()))
