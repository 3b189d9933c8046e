"""`notes.json` in the state folder: what a later run should know beside the pages.

Format version 1 is an object of `version`, `pins` and `names`. A pin has the `shelf`'s id and the `hashes`,
in hexadecimal, and `expires`, in Unix seconds. `names` has the names under which each model was served.
"""

import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import call
from pathlib import Path

from kvrouterd.errors import StartupError

log = logging.getLogger(__name__)

FILE_NAME = "notes.json"
FORMAT_VERSION = 1
_MAX_NAMED_MODELS = 256


@dataclass(frozen=True)
class NotedPin:
    shelf_id: bytes
    hashes: list[bytes]
    expires_unix_s: float

    @cached_property
    def encoded(self) -> bytes:
        """Kept, since each change of any pin writes them all, on the event loop."""
        hashes = [each.hex() for each in self.hashes]
        fields = {"shelf": self.shelf_id.hex(), "hashes": hashes, "expires": self.expires_unix_s}
        return json.dumps(fields).encode()


def delete_notes(state_dir: Path) -> None:
    (state_dir / FILE_NAME).unlink(missing_ok=True)


class Notes:
    """`run` does a write, and deals with OSError."""

    def __init__(self, state_dir: Path, run: Callable[[Callable[[], object]], object] = call) -> None:
        self.pins: list[NotedPin] = []
        # The model that was named last comes last.
        self.names: dict[str, list[str]] = {}
        self._run = run
        self._path = state_dir / FILE_NAME
        if self._path.exists():
            try:
                self._read()
            except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
                log.warning("%s is damaged, so its pins are dropped", self._path)
                self.pins, self.names = [], {}

    def set_pins(self, pins: Iterable[NotedPin]) -> None:
        self.pins = list(pins)
        self._run(self._write)

    def add_names(self, model: str, served_names: Sequence[str]) -> None:
        known = self.names.get(model, [])
        if not set(served_names) <= set(known):
            self.names.pop(model, None)
            self.names[model] = list(dict.fromkeys([*served_names, *known]))[: max(16, len(served_names))]
            if len(self.names) > _MAX_NAMED_MODELS:
                del self.names[next(iter(self.names))]
            self._run(self._write)

    def _read(self) -> None:
        fields = json.loads(self._path.read_bytes())
        if fields["version"] != FORMAT_VERSION:
            raise StartupError(
                f"{self._path} has format version {fields['version']}, and this release reads version "
                f"{FORMAT_VERSION}: run the release that wrote it, or delete it to drop its pins"
            )
        self.names = {model: list(map(str, names)) for model, names in fields["names"].items()}
        self.pins = [
            NotedPin(bytes.fromhex(each["shelf"]), list(map(bytes.fromhex, each["hashes"])), each["expires"])
            for each in fields["pins"]
            if math.isfinite(each["expires"])
        ]

    def _write(self) -> None:
        pins, names = b", ".join(each.encoded for each in self.pins), json.dumps(self.names).encode()
        draft = self._path.with_suffix(".new")
        draft.write_bytes(b'{"version": %d, "pins": [%b], "names": %b}' % (FORMAT_VERSION, pins, names))
        draft.replace(self._path)
