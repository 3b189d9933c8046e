"""What the folders that hold pools share: one node to each, and files that say their format."""

import fcntl
import logging
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kvrouterd.errors import StartupError

log = logging.getLogger(__name__)


@contextmanager
def exclusive(folder: Path, flag: str, pool: str) -> Iterator[None]:
    with ExitStack() as cleanup:
        try:
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another node is using {flag} {folder}") from None
        except OSError as error:
            raise StartupError(f"cannot create the {pool} pool in {folder}: {error.strerror}") from None
        yield


def open_pool_file(path: Path) -> int:
    """A file of an earlier run also gets this run's mode, which the umask holds."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    os.umask(umask := os.umask(0o077))
    os.fchmod(descriptor, 0o666 & ~umask)
    return descriptor


def has_format(path: Path, head: bytes, magic: int, version: int) -> bool:
    """False for a damaged file. One of another release is refused, so that going back loses nothing."""
    found_magic, found_version = struct.unpack("<QQ", head[:16].ljust(16, b"\0"))
    if found_magic != magic:
        log.warning("%s is damaged, so its pool starts empty", path)
    elif found_version != version:
        raise StartupError(
            f"{path} has format version {found_version}, and this release reads version {version}: "
            "run the release that wrote it, or discard its pages with --start-empty"
        )
    return bool(found_magic == magic)
