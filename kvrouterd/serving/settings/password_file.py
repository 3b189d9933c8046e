"""A password that is kept in a file, and may be replaced while a daemon runs."""

import json
import logging
import stat
from pathlib import Path

from kvrouterd.errors import SettingsError

log = logging.getLogger(__name__)

_MAX_BYTES = 16 << 10


class PasswordFile:
    """Raises SettingsError if the file is unusable at first. Later, the last usable password stays."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._password = self._read()
        self._complaint = ""

    def current(self) -> str:
        try:
            self._password = self._read()
            self._complaint = ""
        except SettingsError as error:
            if str(error) != self._complaint:
                log.warning("keeping the earlier password: %s", error)
            self._complaint = str(error)
        return self._password

    def _read(self) -> str:
        try:
            status = self._path.stat()
            # A pipe could be read only once, and might block.
            if not stat.S_ISREG(status.st_mode):
                raise ValueError("it is not a regular file")
            if status.st_size > _MAX_BYTES:
                raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
            return _parse(self._path.read_bytes())
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise SettingsError(f"cannot use the password file {self._path}: {cause}") from None


def _parse(content: bytes) -> str:
    try:
        # Windows saves UTF-16, or UTF-8 with a byte order mark.
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        # Python's message quotes a byte of the password.
        raise ValueError("it is not text in UTF-8 or UTF-16") from None
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    # A password may start with #, so a line that is alone is never a comment.
    if len(lines) > 1:
        lines = [line for line in lines if not line.startswith("#")]
    if len(lines) != 1:
        raise ValueError(f"it must have one line with the password, and has {len(lines)}")
    return lines[0]
