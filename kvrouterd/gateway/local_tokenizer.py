"""Tokenizes in the gateway's own process, and each turn of a chat only once."""

import re
import threading
from array import array
from collections import OrderedDict
from typing import Any

from xxhash import xxh3_128_intdigest

from kvrouterd.errors import StartupError
from kvrouterd.gateway.request import Request

_CACHE_TOKENS = 32 << 20
# What an entry takes beside its tokens.
_ENTRY_TOKENS = 64
# A long text is also cut at a word, so that it can share its start with an earlier one.
_PIECE_CHARACTERS = 4096
_WORD_START = re.compile(r"(?<=[a-z]) (?=[a-z])")
_WORD_SAMPLE = "the quick brown fox, jumps over 12 lazy dogs"


class LocalTokenizer:
    """A transformers tokenizer. Any thread may encode, and tokenizing gives up the GIL."""

    def __init__(self, name: str) -> None:
        try:
            from transformers import AutoTokenizer

            self._tokenizer: Any = AutoTokenizer.from_pretrained(name)
            self._backend = self._tokenizer.backend_tokenizer
        except ImportError as error:
            raise StartupError(f"--tokenizer needs `pip install '.[gateway]'`: {error}") from None
        except (OSError, ValueError, AttributeError) as error:
            raise StartupError(f"cannot load --tokenizer {name}: {str(error).splitlines()[0]}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder().values()
        starts = "|".join(re.escape(each.content) for each in added if each.special and not each.lstrip)
        # Text on the two sides of a special token never merges. The token stays with the text after it.
        self._turn_start = re.compile(f"(?={starts})" if starts else "(?!)")
        with_specials = self._backend.encode("a")
        self._is_added = list(map(bool, with_specials.special_tokens_mask))
        self._sample_ids = with_specials.ids
        words = re.split(f"(?={_WORD_START.pattern})", _WORD_SAMPLE)
        self._splits_at_words = self._encode([_WORD_SAMPLE])[0] == sum(self._encode(words), array("I"))
        self._cache: OrderedDict[int, array[int]] = OrderedDict()
        self._cached_tokens = 0
        self._lock = threading.Lock()

    def encode(self, request: Request) -> list[int]:
        """Raises whatever the chat template does."""
        fields = request.fields
        if isinstance(request.prompt, str):
            tokens = self._encode_text(request.prompt)
            return self._with_specials(tokens) if fields.get("add_special_tokens", True) else tokens
        is_continued = bool(fields.get("continue_final_message"))
        text = self._tokenizer.apply_chat_template(
            request.messages,
            tokenize=False,
            add_generation_prompt=fields.get("add_generation_prompt", not is_continued),
            continue_final_message=is_continued,
        )
        return self._encode_text(text)

    def _with_specials(self, tokens: list[int]) -> list[int]:
        start = self._is_added.index(False)
        stop = len(self._is_added) - self._is_added[::-1].index(False)
        return [*self._sample_ids[:start], *tokens, *self._sample_ids[stop:]]

    def _encode_text(self, text: str) -> list[int]:
        pieces = [piece for turn in self._turn_start.split(text) for piece in self._cut(turn)]
        keys = [xxh3_128_intdigest(piece.encode()) for piece in pieces]
        with self._lock:
            found = {key: self._cache[key] for key in keys if key in self._cache}
        missing = {key: piece for key, piece in zip(keys, pieces, strict=True) if key not in found}
        found.update(zip(missing, self._encode(list(missing.values())), strict=True))
        with self._lock:
            for key, tokens in found.items():
                if self._cache.pop(key, None) is None:
                    self._cached_tokens += len(tokens) + _ENTRY_TOKENS
                self._cache[key] = tokens
            while self._cached_tokens > _CACHE_TOKENS:
                self._cached_tokens -= len(self._cache.popitem(last=False)[1]) + _ENTRY_TOKENS
        joined = array("I")
        for key in keys:
            joined += found[key]
        return joined.tolist()

    def _cut(self, turn: str) -> list[str]:
        pieces = []
        start = 0
        while self._splits_at_words and (word := _WORD_START.search(turn, start + _PIECE_CHARACTERS)):
            pieces.append(turn[start : word.start()])
            start = word.start()
        return [*pieces, turn[start:]]

    def _encode(self, texts: list[str]) -> list["array[int]"]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False) if texts else []
        return [array("I", each.ids) for each in encodings]
