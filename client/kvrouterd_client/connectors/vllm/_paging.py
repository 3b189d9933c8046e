"""Which pages a prefix needs, and which blocks hold them. The rules for each group are vLLM's own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from kvrouterd_client.connectors.vllm._messages import GroupShape, HandoffPages, Pages


class Paging:
    def __init__(
        self,
        manager: Any,
        shapes: Sequence[GroupShape],
        hash_tokens: int,
        drops_last_page: bool,
        lookahead_tokens: int = 0,
    ) -> None:
        """`manager` is vLLM's KVCacheManager. `drops_last_page` is for drafters that read a token ahead."""
        self._manager, self._drops_last_page, self.hash_tokens = manager, drops_last_page, hash_tokens
        self.lookahead_tokens = lookahead_tokens
        self._rules = manager.coordinator.single_type_managers
        self._groups = {shape.group: shape for shape in shapes}
        self._alignment = math.lcm(*(rule.block_size for rule in self._rules))
        # HiSparse fills its other groups from those that have a role.
        has_every_group = len(self._groups) == len(self._rules) or all(shape.role for shape in shapes)
        self._has_kv_of_each_token = has_every_group and not any(shape.is_state for shape in shapes)

    def hashes(self, request: Any, group: int, first: int = 0, stop: int | None = None) -> list[bytes]:
        """A page that spans several of vLLM's hashes goes by the last."""
        step = self._groups[group].page_tokens // self.hash_tokens
        return list(
            request.block_hashes[(first + 1) * step - 1 : None if stop is None else stop * step : step]
        )

    @property
    def main_page_tokens(self) -> int:
        """The page size of the first group that keeps whole prefixes, by which gateways count."""
        main = min(self._groups, key=lambda group: (bool(self._first_needed(group, 1 << 30)), group))
        return self._groups[main].page_tokens

    def longest_prefix(self, present: Mapping[int, bytes], held: int, limit: int) -> int:
        """The most tokens, up to `limit`, that an engine which has `held` can reach by loading."""
        end = min(len(flags) * self._groups[group].page_tokens for group, flags in present.items())
        for group, flags in present.items():
            if not self._first_needed(group, end):
                gap = (flags + b"\0").find(0, min(len(flags), held // self._groups[group].page_tokens))
                end = min(end, (gap - self._drops_last_page) * self._groups[group].page_tokens)
        end -= end % self._alignment
        if end > limit:
            end = limit if self._has_kv_of_each_token else limit - limit % self._alignment
        while end > held:
            if all(0 not in flags[self._needed(group, held, end)] for group, flags in present.items()):
                return end
            end -= end % self._alignment or self._alignment
        return held

    def last_boundary(self, tokens: int) -> int:
        return tokens - tokens % self._alignment

    def handoff_tokens(self, prompt_tokens: int) -> int:
        """The decoder computes the last token itself. A state exists only at the end of a page."""
        # Beyond this, a drafter's KV depends on tokens that the prefill engine sampled.
        tokens = max(0, prompt_tokens - max(1, self.lookahead_tokens))
        if self._has_kv_of_each_token:
            return tokens
        if self._drops_last_page:
            return max(0, self.last_boundary(prompt_tokens) - self._alignment)
        return self.last_boundary(tokens)

    def final_tokens(self, request: Any, computed_tokens: int) -> int:
        """The tokens of the pages that nothing will write again."""
        # A drafter that reads several tokens ahead rewrites its last positions in the next step.
        tokens = max(0, computed_tokens - max(0, self.lookahead_tokens - 1))
        # Only verified tokens have hashes, so no speculative token is ever saved.
        return min(tokens // self.hash_tokens, len(request.block_hashes)) * self.hash_tokens

    def can_end_at(self, tokens: int) -> bool:
        return self._has_kv_of_each_token or not tokens % self._alignment

    def to_load(self, request: Any, held: int, end: int) -> dict[int, Pages]:
        tables, pages = self._tables(request), {}
        for group in self._groups:
            needed = self._needed(group, held, end)
            hashes = self.hashes(request, group, needed.start, needed.stop)
            pages[group] = Pages(hashes, _ids(tables[group][needed]))
        return pages

    def to_save(self, request: Any, start: int, end: int) -> dict[int, Pages]:
        """The full pages that end after `start` and by `end`, of which the engine still has a block."""
        tables, pages = self._tables(request), {}
        for group, shape in self._groups.items():
            first, stop = start // shape.page_tokens, end // shape.page_tokens
            kept = [
                (page_hash, tables[group][page].block_id)
                for page, page_hash in enumerate(self.hashes(request, group, first, stop), first)
                if self._holds(shape, tables[group], page)
            ]
            if kept:
                pages[group] = Pages(*map(list, zip(*kept, strict=True)))
        return pages

    def to_hand_off(self, request: Any, held: int, end: int) -> dict[int, HandoffPages]:
        tables, pages = self._tables(request), {}
        for group, shape in self._groups.items():
            first, needed = self._first_needed(group, end), self._needed(group, held, end)
            pages[group] = HandoffPages(
                end - first * shape.page_tokens, needed.start - first, _ids(tables[group][needed])
            )
        return pages

    def has_prefix(self, request: Any, end: int) -> bool:
        tables = self._tables(request)
        return all(
            self._holds(shape, tables[group], page)
            for group, shape in self._groups.items()
            for page in range(self._first_needed(group, end), -(-end // shape.page_tokens))
        )

    def block_ids(self, request: Any) -> list[int]:
        return [block_id for table in self._tables(request) for block_id in _ids(table)]

    def _tables(self, request: Any) -> Sequence[Sequence[Any]]:
        tables: Sequence[Sequence[Any]] = self._manager.get_blocks(request.request_id).blocks
        return tables

    def _first_needed(self, group: int, tokens: int) -> int:
        skipped_tokens: int = max(0, self._rules[group].get_num_skipped_tokens(tokens))
        return skipped_tokens // self._groups[group].page_tokens

    def _needed(self, group: int, held: int, end: int) -> slice:
        page_tokens = self._groups[group].page_tokens
        return slice(max(held // page_tokens, self._first_needed(group, end)), -(-end // page_tokens))

    @staticmethod
    def _holds(shape: GroupShape, table: Sequence[Any], page: int) -> bool:
        if page >= len(table) or table[page].is_null:
            return False
        # A state block is the engine's scratch space until it has entered the prefix cache.
        return not shape.is_state or bool(table[page].block_hash_num_tokens == (page + 1) * shape.page_tokens)


def _ids(blocks: Sequence[Any]) -> list[int]:
    return [block.block_id for block in blocks]
