"""The revision of the weights that SGLang has now. Nothing here imports SGLang."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kvrouterd_client.connectors.sglang._hooks import wrap


class Weights:
    """Follows weights updates, of which SGLang tells no cache.

    From an update's first write the revision is random. It becomes the update's version only once the update
    has succeeded, so weights that are half written share no pages.
    """

    def __init__(self, version: str, is_updated: bool = False) -> None:
        # Empty while the engine has the weights that it started with.
        self.revision = ""
        # The last version that has named weights. It cannot name the next ones too.
        self._version = version
        # A session is an update in several calls.
        self._is_in_session = self._is_writing = False
        # The version that the update will end with.
        self._next_version: str | None = None
        if is_updated:
            self._forget()

    def watch(self, scheduler: type, updater: type) -> None:
        # Every kind of update enters this before it writes.
        wrap(updater, "_observe_weight_load", self._write)
        wrap(updater, "flush_cache_after_weight_update", self._flush)
        wrap(updater, "begin_weight_update", self._begin)
        wrap(updater, "end_weight_update", self._end)
        wrap(scheduler, "record_weight_version_change", self._record)

    @contextmanager
    def _write(self, observe: Any, *arguments: Any, **options: Any) -> Iterator[None]:
        self._forget()
        self._is_writing = True
        try:
            with observe(*arguments, **options):
                yield
        finally:
            self._is_writing = False
        if not self._is_in_session:
            self._name(self._next_version)

    def _flush(self, flush: Any, *arguments: Any, **options: Any) -> Any:
        """SGLang records the version first, and then refuses to flush if a request or a save is pending."""
        success, message = flush(*arguments, **options)
        if not success:
            self._next_version = None
        return success, message

    def _begin(self, begin: Any, request: Any) -> Any:
        reply = begin(request)
        if reply.success:
            # A trainer may now write the weights directly, with no further call.
            self._is_in_session = True
            self._forget()
        return reply

    def _end(self, end: Any, request: Any) -> Any:
        reply = end(request)
        version, self._next_version = self._next_version, None
        self._is_in_session = False
        if reply.success:
            self._name(version)
        return reply

    def _record(self, record: Any, new_version: str | None) -> None:
        record(new_version)
        if self._is_in_session or self._is_writing:
            self._next_version = new_version
        else:
            self._name(new_version)

    def _forget(self) -> None:
        self.revision = f"random-{secrets.token_hex(16)}"
        self._next_version = None

    def _name(self, version: str | None) -> None:
        if version and version != self._version:
            self.revision = self._version = version
