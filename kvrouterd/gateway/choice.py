"""Ranks engines by how soon each could start a request, in tokens of prefill. No I/O and no clock."""

from dataclasses import dataclass

from kvrouterd.gateway.engine import Engine

# What loading a token costs, as a share of computing it.
_LOAD_COSTS = {"node": 0.05, "peer": 0.1, "disk": 0.15}
_FIRST_LOAD_TOKENS = 16
# What a running request takes from a new one's prefill.
_REQUEST_TOKENS = 64
# A prompt of which less is in any engine's cache is new. New ones are spread, so that every cache is used.
_NEW_SHARE = 0.25
_INFLOW_COST = 0.1


@dataclass(slots=True)
class Option:
    """One engine, and the prompt's leading tokens that it could get from each place."""

    engine: Engine
    # In its own cache: by its events, and by what it was sent before.
    engine_tokens: int = 0
    affinity_tokens: int = 0
    node_tokens: int = 0
    disk_tokens: int = 0
    peer_tokens: int = 0
    is_sessions: bool = False
    # Set by `rank`: its own work for this request, and that with the wait.
    prefill_tokens: float = 0.0
    cost: float = 0.0

    @property
    def indexed_tokens(self) -> int:
        return max(self.engine_tokens, self.node_tokens, self.disk_tokens, self.peer_tokens)

    @property
    def cached_tokens(self) -> int:
        return max(self.indexed_tokens, self.affinity_tokens)

    @property
    def reason(self) -> str:
        """The nearest place that has most of what it need not compute."""
        places = {
            "engine": self.engine_tokens,
            "node": self.node_tokens,
            "disk": self.disk_tokens,
            "peer": self.peer_tokens,
        }
        for place, tokens in places.items():
            if tokens and 2 * tokens >= self.cached_tokens:
                return place
        return "session" if self.is_sessions else "affinity" if self.affinity_tokens else "load"


def rank(options: list[Option], prompt_tokens: int, cache_weight: float, now_s: float) -> list[Option]:
    """The best first. A request's own work counts `cache_weight` times, since it also delays later ones."""
    most_held = max(max(each.engine_tokens, each.affinity_tokens) for each in options)
    is_new = most_held < _NEW_SHARE * prompt_tokens
    for option in options:
        engine = option.engine
        option.prefill_tokens = _prefill_tokens(option, prompt_tokens)
        option.cost = (
            cache_weight * option.prefill_tokens
            + engine.backlog.tokens(now_s)
            + _REQUEST_TOKENS * (engine.backlog.requests + engine.other_requests)
            + is_new * _INFLOW_COST * engine.backlog.inflow_tokens(now_s)
        )
    return sorted(options, key=lambda each: (each.cost, each.engine.chosen_at_s))


def _prefill_tokens(option: Option, prompt_tokens: int) -> float:
    reached = own = min(prompt_tokens, max(option.engine_tokens, option.affinity_tokens))
    work = 0.0
    for place, tokens in (
        ("node", option.node_tokens),
        ("disk", option.disk_tokens),
        ("peer", option.peer_tokens),
    ):
        if tokens > reached:
            work += _LOAD_COSTS[place] * (tokens - reached)
            reached = tokens
    if reached > own:
        work = min(work + _FIRST_LOAD_TOKENS, reached - own)
    return work + prompt_tokens - reached
