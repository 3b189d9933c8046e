"""The calls of an S3 bucket or a shared folder, each with a time limit, a count and a short cause."""

import asyncio
import os
import re
import time
from collections import Counter
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import obstore
from obstore.exceptions import BaseError, NotFoundError
from obstore.store import LocalStore, S3Store

from kvrouterd.errors import StartupError
from kvrouterd_client._protocol.wire import Bytes

Answer = TypeVar("Answer")

# An engine waits for reads, and nothing waits for the others.
_TIMEOUTS_S = {"read": 3.0, "list": 120.0, "write": 30.0, "delete": 30.0}
_LISTED_AT_ONCE = 1000
_ABANDONED_S = 3600


class BucketError(Exception):
    """A call failed. The message names the cause."""


class MissingObjectError(BucketError):
    """Somebody has deleted it."""


class Listed(NamedTuple):
    name: str
    size_bytes: int
    written_unix_s: float


class Bucket:
    """Names are relative to the URL. S3's endpoint, region and credentials come from the AWS_* variables."""

    def __init__(self, url: str) -> None:
        self.url = url
        # By operation and "ok" or "error".
        self.calls: Counter[tuple[str, str]] = Counter()
        self.folder = Path(url.removeprefix("file://")) if url.startswith("file://") else None
        self._store: Any = None
        if not self.folder:
            endpoints = (
                os.environ.get(name, "")
                for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
            )
            endpoint = next(filter(None, endpoints), "")
            try:
                self._store = S3Store.from_url(
                    url,
                    config={"endpoint": endpoint} if endpoint else None,
                    client_options={"allow_http": endpoint.startswith("http://")},
                    retry_config={"max_retries": 1, "retry_timeout": timedelta(seconds=2)},
                )
            except (BaseError, ValueError) as error:
                raise StartupError(f"--object-store {url}: {_cause(error)}") from None

    async def list(self, folder: str) -> Sequence[Listed]:
        stream = obstore.list(await self._open("list"), folder, chunk_size=_LISTED_AT_ONCE)

        async def collect() -> Sequence[Listed]:
            return [
                Listed(each["path"], each["size"], each["last_modified"].timestamp())
                async for chunk in stream
                for each in chunk
            ]

        return await self._call("list", collect())

    async def read(self, name: str, start: int, end: int) -> Bytes:
        store = await self._open("read")
        data = await self._call("read", obstore.get_range_async(store, name, start=start, end=end))
        return np.frombuffer(memoryview(data), np.uint8)

    async def write(self, name: str, data: bytes) -> None:
        """One request, or a rename, so that a writer that dies leaves no part of an object."""
        await self._call(
            "write", obstore.put_async(await self._open("write"), name, data, use_multipart=False)
        )

    async def delete(self, name: str) -> None:
        with suppress(MissingObjectError):
            await self._call("delete", obstore.delete_async(await self._open("delete"), name))

    def delete_abandoned_uploads(self, folder: str) -> None:
        """Blocks. In a folder, a writer that died leaves a file that no listing shows."""
        for path in self.folder.glob(f"{folder}/*/*/*.kvo#*") if self.folder else ():
            with suppress(OSError):
                if path.stat().st_mtime < time.time() - _ABANDONED_S:
                    path.unlink()

    async def _open(self, operation: str) -> Any:
        """A shared file system may be absent or hung at the start, so it is opened late and on a thread."""
        if self._store is None:
            self._store = await self._call(operation, asyncio.to_thread(LocalStore, self.folder, mkdir=True))
        return self._store

    async def _call(self, operation: str, call: Awaitable[Answer]) -> Answer:
        try:
            async with asyncio.timeout(_TIMEOUTS_S[operation]):
                answer = await call
        except (BaseError, OSError, ValueError) as error:
            is_missing = isinstance(error, FileNotFoundError | NotFoundError) and operation in (
                "read",
                "delete",
            )
            self.calls[operation, "ok" if is_missing else "error"] += 1
            cause = _cause(error) or f"no answer in {_TIMEOUTS_S[operation]:g} s"
            raise (MissingObjectError if is_missing else BucketError)(
                f"cannot {operation} {self.url}: {cause}"
            ) from None
        self.calls[operation, "ok"] += 1
        return answer


def _cause(error: Exception) -> str:
    """The library's message ends in a dump of its structures, and an S3 error may echo the request."""
    text = str(error)
    if code := re.search(r"status code: (\d{3}[\w ]*).*?<Code>(\w+)</Code>", text, re.DOTALL):
        return f"{code[1].strip()} ({code[2]})"
    system = re.search(r'message: "([^"]+)"', text)
    first_line = re.sub(r"\?\S+", "", text.partition("\n")[0])[:300]
    return f"{first_line} ({system[1]})" if system and system[1] not in first_line else first_line
