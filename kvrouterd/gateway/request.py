"""A caller's request, without what only the gateway may say to an engine."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvrouterd_client._protocol.spans import NO_SPAN, Span

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
# Routed by load alone. A route that is not listed is refused, so that an engine's admin routes stay private.
OTHER_ROUTES = (
    *("/v1/embeddings", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    *("/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score", "/v1/classify", "/classify", "/pooling"),
    *("/tokenize", "/detokenize"),
)
UPLOAD_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")
POSTED_ROUTES = frozenset((CHAT, COMPLETIONS, *OTHER_ROUTES, *UPLOAD_ROUTES))

# These name an address, a source of pages or a rank, or replace the prompt.
_PRIVATE_FIELDS = frozenset(
    {"kv_transfer_params", "ec_transfer_params", "kv_hints", "custom_params", "input_ids"}
    | {"data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank"}
)
_PASSED_HEADERS = frozenset(
    {"authorization", "x-api-key", "accept", "user-agent", "x-request-id", "traceparent", "tracestate"}
    | {"anthropic-version", "anthropic-beta", "openai-organization", "openai-project"}
)
# Each list or object takes the parser some 25 times its bytes.
_MAX_BRACKETS = 500_000
_SESSION_HEADER = "x-session-id"


class RefusalError(Exception):
    """The gateway's own answer to a request. Its message never quotes the prompt."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    @property
    def headers(self) -> dict[str, str]:
        return {"content-type": "application/json"} | (
            {"retry-after": "1"} if self.status in (429, 503) else {}
        )

    def to_json(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return json.dumps(
            {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}
        ).encode()


def check_route(method: str, path: str) -> None:
    """Raises RefusalError unless an engine may be sent it."""
    if path not in POSTED_ROUTES:
        raise RefusalError(404, "unknown_route", f"the gateway does not serve {path[:200]!r}")
    if method != "POST":
        raise RefusalError(405, "unknown_route", f"{path} takes POST")


@dataclass(eq=False)
class Request:
    """One request that an engine may be sent."""

    path: str
    fields: dict[str, Any]
    # In lower case.
    headers: dict[str, str] = field(default_factory=dict)
    session: str = ""
    # The caller's bytes, if no field was dropped.
    original: bytes | None = None
    span: Span = NO_SPAN

    @classmethod
    def parse(cls, path: str, body: bytes, headers: Mapping[str, str]) -> "Request":
        """Raises RefusalError."""
        if body.count(b"{") + body.count(b"[") > _MAX_BRACKETS:
            raise RefusalError(
                413, "body_too_large", f"a body is limited to {_MAX_BRACKETS} opening brackets"
            )
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            cause = (
                f": {error.msg} at character {error.pos}" if isinstance(error, json.JSONDecodeError) else ""
            )
            raise RefusalError(400, "invalid_json", f"the body is not JSON{cause}") from None
        if not isinstance(fields, dict):
            raise RefusalError(400, "invalid_json", "the body must be a JSON object")
        request = cls.of(path, fields, headers)
        if request.fields == fields:
            request.original = body
        return request

    @classmethod
    def of(cls, path: str, fields: Mapping[str, Any], headers: Mapping[str, str]) -> "Request":
        """Raises RefusalError."""
        if not isinstance(fields.get("model"), str | None):
            raise RefusalError(400, "invalid_model", "model must be a string")
        kept = _without_private(fields)
        if isinstance(kept.get("vllm_xargs"), dict):
            kept["vllm_xargs"] = _without_private(kept["vllm_xargs"])
        headers = {name.lower(): value for name, value in headers.items()}
        session = headers.get(_SESSION_HEADER) or fields.get("prompt_cache_key") or fields.get("user") or ""
        passed = {name: value for name, value in headers.items() if name in _PASSED_HEADERS}
        return cls(path, kept, passed, session if isinstance(session, str) else "")

    @property
    def model(self) -> str:
        return self.fields.get("model") or ""

    @property
    def salt(self) -> str:
        salt = self.fields.get("cache_salt")
        return salt if isinstance(salt, str) else ""

    @property
    def has_prompt(self) -> bool:
        return self.path in (CHAT, COMPLETIONS)

    @property
    def is_streamed(self) -> bool:
        return self.fields.get("stream") is True

    @property
    def messages(self) -> list[Any]:
        messages = self.fields.get("messages")
        return messages if self.path == CHAT and isinstance(messages, list) else []

    @property
    def prompt(self) -> str | list[int] | None:
        """Of a completion that has exactly one."""
        prompt = self.fields.get("prompt") if self.path == COMPLETIONS else None
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        is_tokens = isinstance(prompt, list) and set(map(type, prompt)) == {int}
        return prompt if isinstance(prompt, str) or is_tokens else None

    @property
    def is_plain_text(self) -> bool:
        """Whether its tokens, model and salt alone decide its hashes. Those of media come from the engine."""
        if any(
            self.fields.get(name)
            for name in ("prompt_embeds", "extra_key", "lora_path", "truncate_prompt_tokens")
        ):
            return False
        if self.path != CHAT:
            return self.prompt is not None
        return bool(self.messages) and all(map(_is_text_message, self.messages))

    @property
    def skips_cache(self) -> bool:
        """Engines compute the whole prompt to give its log probabilities."""
        fields = self.fields
        wants_logprobs = fields.get("logprobs") is not None and fields.get("logprobs") is not False
        return fields.get("prompt_logprobs") is not None or bool(fields.get("echo") and wants_logprobs)

    def texts(self) -> Iterator[str]:
        """The prompt's parts in order, for comparing it with earlier ones."""
        if self.messages and self.fields.get("tools"):
            yield json.dumps(self.fields["tools"])
        for message in self.messages:
            is_simple = isinstance(message, dict) and isinstance(message.get("content"), str)
            yield f"{message.get('role')}:{message['content']}" if is_simple else json.dumps(message)
        if self.path == COMPLETIONS:
            prompt = self.fields.get("prompt")
            yield prompt if isinstance(prompt, str) else json.dumps(prompt)

    def body(self, added: Mapping[str, Any]) -> bytes:
        return self.original if self.original and not added else json.dumps({**self.fields, **added}).encode()


def _without_private(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in fields.items()
        if name not in _PRIVATE_FIELDS and not name.startswith("bootstrap_")
    }


def _is_text_message(message: Any) -> bool:
    if not isinstance(message, dict):
        return False
    parts = message.get("content")
    return not isinstance(parts, list) or all(
        isinstance(part, dict) and part.get("type") == "text" for part in parts
    )
