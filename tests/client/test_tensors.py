"""Any dtype and any strides, from one node to another."""

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.support import eventually, new_hashes, random_bytes, summary

SHAPE = (6, 4, 8)
VIEWS = {
    "contiguous": lambda make: make(*SHAPE),
    "slot axis last": lambda make: make(8, 4, 6).swapaxes(0, 2),
    "every other element": lambda make: make(12, 4, 16)[::2, :, ::2],
    "one of k and v": lambda make: make(2, *SHAPE)[1],
}


def make_torch(dtype):
    return lambda *shape: torch.from_numpy(random_bytes(*shape[:-1], shape[-1] * dtype.itemsize)).view(dtype)


def make_numpy(dtype):
    return lambda *shape: random_bytes(*shape[:-1], shape[-1] * np.dtype(dtype).itemsize).view(dtype)


def raw(tensor):
    if isinstance(tensor, torch.Tensor):
        return tensor.contiguous().view(torch.uint8).numpy().copy()
    return tensor.copy().view(np.uint8).reshape(*tensor.shape[: max(1, tensor.ndim - 1)], -1)


def check_round_trip(connect, fleet, sent, landed):
    hashes, before = new_hashes(3), [[raw(part) for part in layer] for layer in landed]
    writer = connect(fleet.a).register(model="m", page_tokens=4, layers=sent)
    reader = connect(fleet.b).register(model="m", page_tokens=4, layers=landed)
    assert summary(writer.store(hashes, [5, 0, 2])) == (3, "ok")
    eventually(lambda: reader.lookup(hashes).pages == 3)
    assert summary(reader.load(hashes, torch.tensor([1, 4, 3]))) == (3, "ok")
    for layers in zip(sent, landed, before, strict=True):
        for source, target, expected in zip(*layers, strict=True):
            expected[[1, 4, 3]] = raw(source)[[5, 0, 2]]
            assert np.array_equal(raw(target), expected)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    ("torch_dtype", "numpy_dtype"),
    [
        (torch.float32, np.float32),
        (torch.bfloat16, ml_dtypes.bfloat16),
        (torch.float8_e4m3fn, ml_dtypes.float8_e4m3fn),
        (torch.complex128, np.complex128),
    ],
)
def test_torch_and_numpy_exchange_pages(connect, fleet, view, torch_dtype, numpy_dtype):
    def layers(make):
        return [(VIEWS[view](make), VIEWS["contiguous"](make)) for _ in range(3)]

    check_round_trip(connect, fleet, layers(make_torch(torch_dtype)), layers(make_numpy(numpy_dtype)))
    check_round_trip(connect, fleet, layers(make_numpy(numpy_dtype)), layers(make_torch(torch_dtype)))


def test_odd_sizes_mixed_dtypes_and_negative_strides(connect, fleet):
    def layers():
        return [(make_numpy("u1")(6, 3), make_numpy("f8")(6, 5)[::-1, ::-1]), (make_numpy("f2")(6),)]

    check_round_trip(connect, fleet, layers(), layers())


@pytest.mark.parametrize("step", [1, -1])
def test_layers_cut_from_one_allocation(connect, fleet, step):
    def layers(step):
        return [tuple(layer) for layer in make_numpy("f2")(20, 2, *SHAPE)[::step]]

    check_round_trip(connect, fleet, layers(1), layers(step))
