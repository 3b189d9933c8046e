"""What the ranks of one engine do together, over torch.distributed.

Each call here is a collective: every rank of `group` must make it, in the same order.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from kvrouterd_client._api.cache import DEFAULT_TIMEOUT_S, Cache
from kvrouterd_client._api.transfer import Transfer
from kvrouterd_client._protocol.arguments import check_layer
from kvrouterd_client._protocol.identity import digest
from kvrouterd_client._protocol.results import WIRE_STATUS, Result, Status, TakeResult, status_from_wire
from kvrouterd_client._protocol.wire import check_hashes

__all__ = ["SplitLoad", "agree"]

# Each rank's share starts with its valid pages and its status, and each part is aligned for any dtype.
_HEADER_BYTES = _ALIGNMENT_BYTES = 16


def agree(takes: Mapping[str, Transfer[TakeResult] | None], group: Any = None) -> dict[str, TakeResult]:
    """Returns the requests whose takes have ended on every rank, each with the same status on all of them.

    It never waits for a take, so call it once a step. A rank that could not start a take passes None. If one
    rank fails, that request fails everywhere, and no other does. One that a rank has not listed is in flight.
    """
    results = {request_id: _result_so_far(takes[request_id]) for request_id in sorted(takes)}
    ended = [
        [_fingerprint(request_id), WIRE_STATUS[result.status], _fingerprint([result.tokens, result.position])]
        for request_id, result in results.items()
        if result
    ]
    counts = _all_gather(torch.tensor(len(ended), device=_device(group)), group).tolist()
    if not min(counts):
        return {}
    padded = torch.tensor(ended + [[-1] * 3] * (max(counts) - len(ended)), device=_device(group))
    ranks = [{name: state for name, *state in rank} for rank in _all_gather(padded, group).tolist()]
    agreed = {}
    for request_id, result in results.items():
        name = _fingerprint(request_id)
        if result is None or not all(name in rank for rank in ranks):
            continue
        statuses, fingerprints = zip(*(rank[name] for rank in ranks), strict=True)
        failed = next(
            (rank for rank, status in enumerate(statuses) if status != WIRE_STATUS[Status.OK]), None
        )
        if failed is not None:
            detail = f"rank {failed} failed" + (f"; here: {result.detail}" if result.detail else "")
            result = TakeResult(pages=0, status=status_from_wire(statuses[failed]), detail=detail)
        elif len(set(fingerprints)) > 1:
            result = TakeResult(
                pages=0, status=Status.INVALID, detail="the ranks differ in tokens or position"
            )
        agreed[request_id] = result
    return agreed


class SplitLoad:
    """Loads replicated KV, such as MLA's, with each rank fetching only its share of the pages.

    The shares are exchanged a layer at a time: all of a layer's parts go in one tensor, and one all-gather.
    """

    def __init__(
        self,
        cache: Cache,
        hashes: Sequence[bytes],
        slots: Any,
        *,
        group: Any = None,
        timeout: float = DEFAULT_TIMEOUT_S,
        keep: bool | None = False,
    ) -> None:
        layout = cache._layout
        hashes = check_hashes(hashes)
        if not all(each.replicated and each.keeps_every_page for each in layout.groups):
            raise ValueError("a split load needs groups that are all replicated, with no window or snapshot")
        parts = (part for each in layout.groups for layer in each.layers.values() for part in layer.values())
        if any(part.on_host and min(part.raw.strides) < 0 for part in parts):
            raise ValueError("a split load cannot use arrays with negative strides")
        self._layout = layout
        self._group = group
        self._device = _device(group)
        self._slots = cache._slots(slots, len(hashes) * layout.page_tokens, written=True)
        self._rank = dist.get_rank(group)
        ranks = dist.get_world_size(group)
        self._share_pages = -(-len(hashes) // ranks)
        self._shares = [
            range(len(hashes))[rank * self._share_pages :][: self._share_pages] for rank in range(ranks)
        ]
        own = slice(self._shares[self._rank].start, self._shares[self._rank].stop)
        self._load = cache.load(
            hashes[own], [each[own] for each in self._slots], timeout, keep, layerwise=True
        )
        self._valid_by_layer: list[int] = []
        self._result = Result(pages=len(hashes), status=Status.OK)

    def wait_layer(self, layer: int) -> int:
        """Returns the leading pages that are valid through this layer. It is the same on every rank."""
        check_layer(layer, self._layout.layer_count)
        while len(self._valid_by_layer) <= layer:
            self._exchange(len(self._valid_by_layer))
            self._valid_by_layer.append(self._result.pages)
        return self._valid_by_layer[layer]

    def result(self) -> Result:
        """Exchanges the layers that are left. Leave the slots alone until it has returned."""
        self.wait_layer(self._layout.layer_count - 1)
        self._load.result()
        return self._result

    def _exchange(self, layer: int) -> None:
        valid = self._load.wait_layer(layer)
        own = self._shares[self._rank]
        # A load that is short but still running lacks pages. One that has ended says why.
        status = (
            Status.OK
            if valid == len(own)
            else self._load.result().status
            if self._load.done()
            else Status.MISS
        )
        parts = []
        size_bytes = _HEADER_BYTES
        for group, slots in zip(self._layout.groups, self._slots, strict=True):
            for part in group.layers.get(layer, {}).values():
                place = slice(size_bytes, size_bytes + self._share_pages * part.page_bytes)
                parts.append((torch.as_tensor(part.raw), slots, place))
                size_bytes = place.stop + -place.stop % _ALIGNMENT_BYTES
        staging = torch.zeros(size_bytes, dtype=torch.uint8, device=self._device)
        staging[:_HEADER_BYTES].view(torch.int64).copy_(torch.tensor([valid, WIRE_STATUS[status]]))
        for tensor, slots, place in parts:
            _as_pages(staging[place], tensor)[:valid] = tensor[_index(slots, own[:valid])]
        for rank, received in enumerate(_all_gather(staging, self._group)):
            share = self._shares[rank]
            (valid, wire_status) = received[:_HEADER_BYTES].view(torch.int64).tolist()
            if valid < len(share) and share[valid] < self._result.pages:
                detail = f"rank {rank} could not load page {share[valid]}"
                self._result = Result(pages=share[valid], status=status_from_wire(wire_status), detail=detail)
            if rank != self._rank:
                for tensor, slots, place in parts:
                    tensor[_index(slots, share[:valid])] = _as_pages(received[place], tensor)[:valid].to(
                        tensor.device
                    )


def _as_pages(memory: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return memory.view(like.dtype).view(len(memory) // like[0].nbytes, *like.shape[1:])


def _index(slots: Any, pages: range) -> torch.Tensor:
    return torch.from_numpy(np.array(slots[pages.start : pages.stop]))


def _result_so_far(take: Transfer[TakeResult] | None) -> TakeResult | None:
    if take is None:
        return TakeResult(pages=0, status=Status.INVALID, detail="the take was never started")
    return take.result() if take.done() else None


def _fingerprint(value: object) -> int:
    return int.from_bytes(digest(value)[:7], "little")


def _device(group: Any) -> torch.device:
    accelerator = None if "gloo" in dist.get_backend(group) else torch.accelerator.current_accelerator()
    return accelerator or torch.device("cpu")


def _all_gather(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    gathered = tensor.new_empty((dist.get_world_size(group), *tensor.shape))
    dist.all_gather(list(gathered), tensor, group=group)
    return gathered
