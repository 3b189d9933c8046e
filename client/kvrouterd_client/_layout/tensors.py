"""Engine tensors as raw memory. torch is used only if the engine has imported it."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Tensor:
    """One of the engine's tensors.

    `raw` shares the engine's memory, as plain words of the same size, so no dtype is ever interpreted.

    It is a numpy array for host memory, and a torch tensor for any other device.
    """

    raw: Any
    dtype: str
    # The engine's own dtype object, numpy's or torch's.
    native_dtype: Any

    @property
    def on_host(self) -> bool:
        return isinstance(self.raw, np.ndarray)

    @property
    def slots(self) -> int:
        return int(self.raw.shape[0])

    @property
    def page_shape(self) -> tuple[int, ...]:
        return tuple(self.raw.shape[1:])

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * int(self.raw.itemsize)

    @property
    def writable(self) -> bool:
        strides = self.raw.strides if self.on_host else self.raw.stride()
        broadcast = any(size > 1 and not stride for size, stride in zip(self.raw.shape, strides, strict=True))
        return not broadcast and (not self.on_host or bool(self.raw.flags.writeable))

    def with_second_axis(self, axis: int) -> "Tensor":
        return replace(
            self, raw=np.moveaxis(self.raw, axis, 1) if self.on_host else self.raw.movedim(axis, 1)
        )


def typed(rows: Any, native_dtype: Any, page_shape: tuple[int, ...]) -> Any:
    """Views rows of bytes as a tensor of the engine's kind, [row, *page_shape]."""
    if isinstance(rows, np.ndarray) and not isinstance(native_dtype, np.dtype):
        rows = sys.modules["torch"].from_numpy(rows)
    return rows.view(native_dtype).reshape(len(rows), *page_shape)


def is_host_memory(tensor: Any) -> bool:
    return bool(tensor.device.type == "cpu")


def adopt(name: str, tensor: Any) -> Tensor:
    torch = sys.modules.get("torch")
    if isinstance(tensor, np.ndarray):
        if tensor.dtype.hasobject:
            raise ValueError(f"{name} holds Python objects, not numbers")
        word = f"i{tensor.itemsize}" if tensor.itemsize in (1, 2, 4, 8) else f"V{tensor.itemsize}"
        adopted = Tensor(np.asarray(tensor).view(word), str(tensor.dtype), tensor.dtype)
    elif torch and isinstance(tensor, torch.Tensor):
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_conj() or tensor.is_meta:
            raise ValueError(f"{name} must be a dense tensor with memory of its own")
        words = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
        raw = tensor.detach().view(words[tensor.itemsize])
        adopted = Tensor(
            raw.numpy() if is_host_memory(tensor) else raw,
            str(tensor.dtype).removeprefix("torch."),
            tensor.dtype,
        )
    else:
        raise ValueError(f"{name} must be a torch tensor or a numpy array, not {type(tensor).__name__}")
    if not tensor.shape or 0 in tensor.shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}: it needs a slot axis, and no empty axis")
    return adopted
