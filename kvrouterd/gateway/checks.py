"""Compares the gateway's predictions with what engines report in their replies."""

import re
import time
from collections import deque
from typing import NamedTuple

# The end of a reply that is searched for its usage.
TAIL_BYTES = 4096
DISTRUST_S = 60.0
_WINDOW = 16
_MIN_WRONG = 4
# A quote within a model's own text is escaped, and so does not match.
_PROMPT_TOKENS = re.compile(rb'[{,]\s*"prompt_tokens":\s*(\d{1,9})')
_CACHED_TOKENS = re.compile(rb'[{,]\s*"cached_tokens":\s*(\d{1,9})')


class Usage(NamedTuple):
    """What a reply says of its prompt."""

    prompt_tokens: int
    cached_tokens: int | None

    @classmethod
    def find(cls, tail: bytes) -> "Usage | None":
        if not (prompt := _PROMPT_TOKENS.findall(tail)):
            return None
        cached = _CACHED_TOKENS.findall(tail)
        return cls(int(prompt[-1]), int(cached[-1]) if cached else None)


class Checks:
    """Distrusts a model's predictions for a while when most of the latest were wrong."""

    def __init__(self, outcomes: dict[tuple[str, str], int]) -> None:
        """It counts in `outcomes`, by check and "right" or "wrong"."""
        # By model and check: the last wrong prediction, in words. It stays until predictions are right again.
        self.failures: dict[tuple[str, str], str] = {}
        self._outcomes = outcomes
        self._latest: dict[tuple[str, str], deque[bool]] = {}
        self._distrusted_until_s: dict[str, float] = {}

    def trusts(self, model: str) -> bool:
        return time.monotonic() > self._distrusted_until_s.get(model, 0)

    def compare_tokens(self, model: str, counted: int, reported: int) -> None:
        self._note(
            model, "tokens", counted != reported, f"it counted {counted} tokens, and the engine {reported}"
        )

    def compare_hit(self, model: str, predicted: int, reported: int, page_tokens: int) -> None:
        """Pages come and go between a match and its request, so only a gross error counts."""
        slack_tokens = max(2 * page_tokens, 256)
        if max(predicted, reported) > slack_tokens:
            is_wrong = abs(predicted - reported) > max(slack_tokens, max(predicted, reported) / 2)
            self._note(
                model,
                "hits",
                is_wrong,
                f"it expected {predicted} cached tokens, and the engine had {reported}",
            )

    def _note(self, model: str, check: str, is_wrong: bool, example: str) -> None:
        self._outcomes[check, "wrong" if is_wrong else "right"] += 1
        latest = self._latest.setdefault((model, check), deque(maxlen=_WINDOW))
        latest.append(is_wrong)
        if is_wrong and sum(latest) >= _MIN_WRONG and 2 * sum(latest) > len(latest):
            self.failures[model, check] = example
            self._distrusted_until_s[model] = time.monotonic() + DISTRUST_S
            latest.clear()
        elif len(latest) >= _MIN_WRONG and 2 * sum(latest) < len(latest):
            self.failures.pop((model, check), None)
