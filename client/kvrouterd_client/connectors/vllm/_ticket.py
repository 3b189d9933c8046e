"""The `kv_transfer_params` that a prefill engine returns, and a decode engine is given."""

import hashlib
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_FIELD, _VERSION = "kvrouterd_handoff", 1
_ID = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}")


@dataclass(frozen=True)
class Ticket:
    """Its id starts with a digest of the prompt, so that no request can be given another prompt's KV."""

    id: str
    tokens: int
    hisparse: bool = False
    """Whether the pages are offered in the form that a HiSparse decoder takes."""

    @classmethod
    def issue(cls, request: Any, tokens: int, lookahead_tokens: int = 0, hisparse: bool = False) -> "Ticket":
        return cls(f"{_digest(request, tokens + lookahead_tokens)}-{secrets.token_hex(16)}", tokens, hisparse)

    @classmethod
    def parse(cls, params: Mapping[str, Any]) -> "Ticket":
        fields = params.get(_FIELD)
        if not isinstance(fields, Mapping) or fields.get("version") != _VERSION:
            raise ValueError(f"kv_transfer_params has no {_FIELD!r} of version {_VERSION}")
        name, tokens = fields.get("id"), fields.get("tokens")
        if not (isinstance(name, str) and _ID.fullmatch(name) and type(tokens) is int and tokens > 0):
            raise ValueError(f"{_FIELD!r} is not as the prefill engine returned it")
        return cls(name, tokens, fields.get("hisparse") is True)

    def fits(self, request: Any, lookahead_tokens: int = 0) -> bool:
        """A drafter's KV also depends on the `lookahead_tokens` after the last one handed over."""
        digest = _digest(request, self.tokens + lookahead_tokens)
        return self.tokens < request.num_prompt_tokens and self.id.startswith(digest)

    def to_params(self) -> dict[str, Any]:
        fields = {"version": _VERSION, "id": self.id, "tokens": self.tokens}
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            _FIELD: fields | {"hisparse": True} if self.hisparse else fields,
        }


def _digest(request: Any, tokens: int) -> str:
    """All that a block hash would cover. vLLM has none for a partial block."""
    lora = request.lora_request
    facts = (
        request.cache_salt,
        lora and (lora.lora_name, lora.lora_path),
        [(item.identifier, item.mm_position.offset) for item in request.mm_features or ()],
    )
    token_ids = np.asarray(request.all_token_ids[:tokens], "<i8")
    return hashlib.sha256(f"{facts}{tokens}:".encode() + token_ids.tobytes()).hexdigest()[:32]
