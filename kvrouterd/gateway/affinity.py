"""Remembers where prompts and sessions went. It needs no tokenizer, router or events. No I/O and no clock."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

_CHUNK_CHARACTERS = 512
_MAX_CHUNKS_PER_PROMPT = 2048
_MAX_CHUNKS = 250_000
_MAX_ENGINES_PER_CHUNK = 4


class Trail(NamedTuple):
    """A prompt as a chain of hashes over its text."""

    keys: list[int]
    # The characters up to the end of each key's chunk.
    ends: list[int]
    characters: int
    # 0 without a session.
    session_key: int

    @classmethod
    def of(cls, scope: str, texts: Iterable[str], session: str) -> "Trail":
        """Prompts of different `scope` share nothing. A chunk also ends with each text."""
        key = _chain(scope, 0)
        session_key = _chain(session, key ^ 1) if session else 0
        keys: list[int] = []
        ends = []
        characters = 0
        for text in texts:
            room = (_MAX_CHUNKS_PER_PROMPT - len(keys)) * _CHUNK_CHARACTERS
            for start in range(0, min(len(text), room), _CHUNK_CHARACTERS):
                chunk = text[start : start + _CHUNK_CHARACTERS]
                key = _chain(chunk, key)
                keys.append(key)
                ends.append(characters + start + len(chunk))
            characters += len(text)
        return cls(keys, ends, characters, session_key)


class Affinity:
    """The engines that were last sent each chunk, and when each should have computed it."""

    def __init__(self) -> None:
        self._by_key: OrderedDict[int, dict[Hashable, float]] = OrderedDict()

    def note(self, trail: Trail, engine: Hashable, computed_at_s: float) -> list[int]:
        """Returns the keys that are new for the engine."""
        new_keys = []
        # The tail first, so that it is also forgotten first.
        for key in filter(None, [*reversed(trail.keys), trail.session_key]):
            engines = self._by_key.pop(key, None) or {}
            if engines.pop(engine, None) is None:
                new_keys.append(key)
            engines[engine] = computed_at_s
            if len(engines) > _MAX_ENGINES_PER_CHUNK:
                del engines[next(iter(engines))]
            self._by_key[key] = engines
        while len(self._by_key) > _MAX_CHUNKS:
            self._by_key.popitem(last=False)
        return new_keys

    def forget(self, keys: Iterable[int], engine: Hashable) -> None:
        for key in keys:
            self._by_key.get(key, {}).pop(engine, None)

    def shares(self, trail: Trail, since_s: float) -> dict[Hashable, float]:
        """How much of the prompt each engine has computed since then, or is computing, from 0 to 1."""
        shares = {}
        for key, end in zip(trail.keys, trail.ends, strict=True):
            if key not in self._by_key:
                break
            for engine, computed_at_s in self._by_key[key].items():
                if computed_at_s > since_s:
                    shares[engine] = end / trail.characters
        return shares

    def of_session(self, trail: Trail) -> Hashable | None:
        return next(reversed(self._by_key.get(trail.session_key, {})), None)


def _chain(text: str, parent: int) -> int:
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"), parent)
