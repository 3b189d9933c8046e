"""The work that an engine has ahead of a new request, as far as this gateway knows. No I/O or clock."""

from dataclasses import dataclass

# Until streamed replies have shown an engine's own speed.
_FIRST_TOKENS_PER_S = 5000.0
_FIRST_SAMPLE_S = 0.2
# The weight that earlier samples keep at each new one.
_SAMPLE_DECAY = 0.95
_INFLOW_HALF_LIFE_S = 60.0


@dataclass(eq=False, slots=True)
class Job:
    """A request that has been sent."""

    prefill_tokens: float
    sent_at_s: float
    # Only a streamed reply shows when its prefill has ended.
    is_streamed: bool


class Backlog:
    """Counts the tokens that an engine has yet to prefill, and the requests that it has not finished."""

    def __init__(self) -> None:
        self.requests = 0
        self._prefilling: dict[Job, None] = {}
        self._tokens = 0.0
        self._inflow_tokens = 0.0
        self._as_of_s = 0.0
        self._last_prefill_end_s = 0.0
        self._sampled_tokens = _FIRST_TOKENS_PER_S * _FIRST_SAMPLE_S
        self._sampled_s = _FIRST_SAMPLE_S

    @property
    def tokens_per_s(self) -> float:
        return max(1.0, self._sampled_tokens / self._sampled_s)

    def tokens(self, now_s: float) -> float:
        self._advance(now_s)
        return self._tokens

    def inflow_tokens(self, now_s: float) -> float:
        """What the engine has lately been given to compute. Earlier requests count for less."""
        self._advance(now_s)
        return self._inflow_tokens

    def start(self, prefill_tokens: float, is_streamed: bool, now_s: float) -> Job:
        self._advance(now_s)
        job = Job(prefill_tokens, now_s, is_streamed)
        self._prefilling[job] = None
        self.requests += 1
        self._tokens += prefill_tokens
        self._inflow_tokens += prefill_tokens
        return job

    def first_token(self, job: Job, now_s: float) -> None:
        if job.is_streamed and job in self._prefilling:
            took_s = now_s - max(job.sent_at_s, self._last_prefill_end_s)
            self._sampled_tokens = _SAMPLE_DECAY * self._sampled_tokens + job.prefill_tokens
            self._sampled_s = _SAMPLE_DECAY * self._sampled_s + max(took_s, 1e-4)
            self._last_prefill_end_s = now_s
        self._end_prefill(job, now_s)

    def end(self, job: Job, now_s: float) -> None:
        self.requests -= 1
        self._end_prefill(job, now_s)

    def _end_prefill(self, job: Job, now_s: float) -> None:
        self._advance(now_s)
        self._prefilling.pop(job, None)
        waiting = [each for each in self._prefilling if each.is_streamed]
        most_tokens = sum(each.prefill_tokens for each in self._prefilling)
        least_tokens = sum(each.prefill_tokens for each in waiting[1:])
        self._tokens = max(least_tokens, min(self._tokens, most_tokens))

    def _advance(self, now_s: float) -> None:
        elapsed_s = now_s - self._as_of_s
        self._as_of_s = now_s
        self._inflow_tokens *= 0.5 ** (elapsed_s / _INFLOW_HALF_LIFE_S)
        if self._prefilling:
            # A stream that has had no token is known to be waiting, however slow the engine has become.
            waiting = [each.prefill_tokens for each in self._prefilling if each.is_streamed]
            least_tokens = sum(waiting[1:]) + sum(waiting[:1]) / 10
            self._tokens = max(least_tokens, self._tokens - elapsed_s * self.tokens_per_s)
