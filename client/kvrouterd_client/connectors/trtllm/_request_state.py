"""What travels beside a request's pages: a digest of its prompt, and its draft's history.

Only a standalone draft has a history. It says that the `valid_length` tokens before `position` have draft KV.
"""

import json
from typing import Any

from kvrouterd_client import page_hashes

VERSION = 1


def export_state(manager: Any, request: Any) -> bytes:
    """Raises ValueError if the draft does not cover the prompt."""
    history = None
    if has_draft_history(manager):
        history = manager.export_draft_history(request.py_request_id)
        _check_history(manager, request.prompt_len, history)
    return json.dumps({"prompt": _prompt_digest(request), "draft": history}).encode()


def restore_state(manager: Any, request: Any, metadata: bytes) -> object:
    """Checks the state and gives it to the cache manager. Returns the history, or raises ValueError."""
    state = json.loads(metadata)
    if not isinstance(state, dict) or state.get("prompt") != _prompt_digest(request):
        raise ValueError("the pages are those of another prompt")
    history = state.get("draft")
    if has_draft_history(manager):
        _check_history(manager, request.prompt_len, history)
        # The manager checks the draft's storage, and that this rank has a page for all of the history.
        manager.restore_draft_history(request.py_request_id, history)
    elif history is not None:
        raise ValueError("the pages come with a draft's history, and this server has no such draft")
    return history


def has_draft_history(manager: Any) -> bool:
    return bool(getattr(manager, "has_standalone_draft_cache", False))


def _check_history(manager: Any, tokens: int, history: Any) -> None:
    if not isinstance(history, dict):
        raise ValueError("the draft's history is missing")
    length, position = history.get("valid_length"), history.get("position")
    window, limit = manager.draft_window_size, manager.draft_max_position_embeddings
    if window is None and limit is not None and tokens > limit:
        # The draft may skip a prompt that is longer than its positions.
        is_whole = length in range(limit + 1)
    else:
        is_whole = length == min(tokens, window or tokens)
    if position != tokens or not is_whole:
        raise ValueError(
            f"the draft's history has {length} tokens up to position {position}, "
            f"which does not cover a prompt of {tokens}"
        )


def _prompt_digest(request: Any) -> str:
    return page_hashes(request.get_tokens(0)[: request.prompt_len], request.prompt_len)[0].hex()
