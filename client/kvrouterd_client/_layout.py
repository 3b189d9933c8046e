"""How an engine's tensors make up a page: layer after layer, part after part, each in C order."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

from kvrouterd_client._tensors import Tensor, adopt
from kvrouterd_client._wire import MAX_BANDS


class Layout:
    def __init__(self, layers: Any) -> None:
        if not isinstance(layers, list | tuple) or not layers:
            raise ValueError("layers must be a list with one tensor, or tuple of tensors, for each layer")
        self.layers = [_adopt_layer(index, layer) for index, layer in enumerate(layers)]
        self.slots = self.layers[0][0].slots
        for index, layer in enumerate(self.layers):
            for part in layer:
                if part.slots != self.slots:
                    raise ValueError(f"layer {index} has {part.slots} slots, but layer 0 has {self.slots}")
        layer_bytes = [sum(part.page_bytes for part in layer) for layer in self.layers]
        self.bands = _cut_bands(layer_bytes)
        self.band_bytes = tuple(sum(layer_bytes[layer] for layer in band) for band in self.bands)
        self.writable = all(part.writable for layer in self.layers for part in layer)

    def describe(self) -> str:
        """The logical layout, such as `30 x (float32[3,64,64], float32[3,64,64])`."""
        layers = (", ".join(_describe_part(part) for part in layer) for layer in self.layers)
        return "; ".join(f"{len(list(equal))} x ({layer})" for layer, equal in groupby(layers))


def _describe_part(part: Tensor) -> str:
    return f"{part.dtype}[{','.join(map(str, part.page_shape))}]"


def _adopt_layer(index: int, layer: Any) -> list[Tensor]:
    if not isinstance(layer, list | tuple):
        return [adopt(f"layer {index}", layer)]
    if not layer:
        raise ValueError(f"layer {index} has no tensors")
    return [adopt(f"part {number} of layer {index}", part) for number, part in enumerate(layer)]


def _cut_bands(layer_bytes: Sequence[int]) -> list[range]:
    """Band k takes the layers that end within the first k + 1 eighths of the page."""
    page_bytes = sum(layer_bytes)
    eighths = [(end * MAX_BANDS - 1) // page_bytes for end in accumulate(layer_bytes)]
    ends = list(accumulate(len(list(band)) for _, band in groupby(eighths)))
    return list(map(range, [0, *ends], ends))
