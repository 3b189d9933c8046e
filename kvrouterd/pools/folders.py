"""What the folders that hold pools share: one node to each, and files that say their format."""

import fcntl
import logging
import os
import shlex
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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


def unreachable_for_others(folders: Iterable[Path], file_mode: str) -> Iterator[tuple[str, str]]:
    """Each folder on the way to these that keeps out those whom --file-mode lets in, and the fix."""
    if file_mode == "600":
        return
    who, letter, bits = (
        ("its group", "g", stat.S_IXGRP | stat.S_IXOTH)
        if file_mode == "660"
        else ("others", "o", stat.S_IXOTH)
    )
    for folder in dict.fromkeys(each for given in folders for each in (given, *given.parents)):
        with suppress(OSError):
            if not (mode := folder.stat().st_mode) & bits:
                yield (
                    f"{folder} has mode {stat.S_IMODE(mode):o}, so {who} cannot use --file-mode {file_mode}",
                    f"Run `chmod {letter}+x {shlex.quote(str(folder))}`.",
                )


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
