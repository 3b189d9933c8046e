"""Gets a prompt's tokens: from an engine, or from a local tokenizer for as long as the two agree."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

from kvrouterd.gateway.engine import Engine
from kvrouterd.gateway.local_tokenizer import LocalTokenizer
from kvrouterd.gateway.request import CHAT, Request
from kvrouterd.gateway.upstream import EngineError, Upstream
from kvrouterd.serving.daemon import spawn

log = logging.getLogger(__name__)

TOKENIZE_TIMEOUT_S = 2.0
# After this many failures in a row, a model's requests do not wait for its engines' tokenizer for a while.
_MAX_FAILURES = 3
_REST_S = 10.0
# The local tokenizer is compared with the engine's on a model's first requests, and then now and again.
_FIRST_COMPARISONS = 4
_COMPARISON_INTERVAL = 256
# Engines treat these in ways of their own, so a chat that has one goes to the engine's tokenizer.
_TEMPLATE_FIELDS = ("tools", "documents", "chat_template", "chat_template_kwargs", "reasoning_effort")
_TOKENIZE_FIELDS = ("model", "add_special_tokens", "add_generation_prompt", "continue_final_message")


class Tokens:
    """Tokenizes for every model. `local` is by the name that an engine lists first, or "" for any."""

    def __init__(self, upstream: Upstream, local: Mapping[str, LocalTokenizer], threads: Executor) -> None:
        # By model: why it has no tokens, and how its local tokenizer differed.
        self.failures: dict[str, str] = {}
        self.differences: dict[str, str] = {}
        self._upstream = upstream
        self._local = local
        self._threads = threads
        self._failures_in_a_row: Counter[str] = Counter()
        self._resting_until_s: dict[str, float] = {}
        self._local_uses: Counter[tuple[str, str]] = Counter()

    async def of(self, request: Request, engine: Engine) -> list[int] | None:
        """None if they cannot be had."""
        if isinstance(request.prompt, list):
            return request.prompt
        model = model_of(engine)
        local = self._local.get(model) or self._local.get("")
        if local and model not in self.differences and is_simple(request):
            try:
                tokens = await asyncio.get_running_loop().run_in_executor(
                    self._threads, local.encode, request
                )
            except Exception as error:  # A template may raise anything, and its words may quote the prompt.
                log.debug("the local tokenizer raised %s", type(error).__name__)
            else:
                uses = self._local_uses[model, request.path] = self._local_uses[model, request.path] + 1
                if uses <= _FIRST_COMPARISONS or not uses % _COMPARISON_INTERVAL:
                    spawn(self._compare(tokens, request, engine))
                return tokens
        if time.monotonic() < self._resting_until_s.get(model, 0):
            return None
        try:
            tokens = await engine_tokens(self._upstream, request, engine.server.url)
        except EngineError as error:
            # The request itself may be at fault, and its own reply will say so.
            is_unlisted = error.status == 404 and request.model not in ("", *engine.server.models)
            if error.status not in (400, 401, 403, 422) and not is_unlisted:
                self._note_failure(model, str(error))
            return None
        self.failures.pop(model, None)
        self._failures_in_a_row.pop(model, None)
        return tokens

    def _note_failure(self, model: str, cause: str) -> None:
        self._failures_in_a_row[model] += 1
        if self._failures_in_a_row[model] >= _MAX_FAILURES:
            self.failures[model] = cause
            self._resting_until_s[model] = time.monotonic() + _REST_S

    async def _compare(self, tokens: list[int], request: Request, engine: Engine) -> None:
        try:
            theirs = await engine_tokens(self._upstream, request, engine.server.url)
        except EngineError:
            return  # The replies' counts still check it.
        if theirs != tokens:
            self.differences[model_of(engine)] = (
                f"--tokenizer gave {len(tokens)} tokens, and engine {engine.name} {len(theirs)} other ones"
            )


async def engine_tokens(upstream: Upstream, request: Request, engine_url: str) -> list[int]:
    """Raises EngineError."""
    fields = request.fields
    body: dict[str, Any] = {name: fields[name] for name in _TOKENIZE_FIELDS if name in fields}
    if request.path == CHAT:
        body["messages"] = request.messages
        body |= {name: fields[name] for name in (*_TEMPLATE_FIELDS, "tool_choice") if name in fields}
    else:
        body["prompt"] = request.prompt
    url = f"{engine_url}/tokenize"
    tokens = (await upstream.call(url, body, TOKENIZE_TIMEOUT_S, request.headers)).get("tokens")
    if not isinstance(tokens, list) or set(map(type, tokens)) - {int}:
        raise EngineError(f"{url} gave no tokens")
    return tokens


def model_of(engine: Engine) -> str:
    """A name that no caller chose, for what is kept by model."""
    return next(iter(engine.models), engine.server.url)


def is_simple(request: Request) -> bool:
    """Whether a local tokenizer can be expected to agree with the engine's."""
    return not any(request.fields.get(name) for name in _TEMPLATE_FIELDS) and all(
        isinstance(message.get("content"), str) and not message.get("tool_calls")
        for message in request.messages
    )
