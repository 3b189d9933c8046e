import hashlib
import struct

import numpy as np
import pytest
import torch

from kvrouterd_client import page_hashes


def test_the_algorithm_is_the_documented_one():
    parent, expected = hashlib.sha256(b"kvrouterd.page.v1" + b"lora").digest(), []
    for page in ([1, 2], [3, 2**32 - 1]):
        parent = hashlib.sha256(parent + struct.pack("<2I", *page)).digest()
        expected.append(parent)
    assert page_hashes([1, 2, 3, 2**32 - 1, 5], 2, salt=b"lora") == expected


def test_golden_vector():
    assert (
        page_hashes(range(8), page_tokens=4)[1].hex()
        == "52ce39558efebe8275d457a4e28bcb7d1b2cdf62b9b51a06af094a40c6fd1ab1"
    )


@pytest.mark.parametrize("convert", [tuple, np.int32, torch.tensor])
def test_the_container_does_not_matter(convert):
    assert page_hashes(convert([5, 6, 7, 8]), 2) == page_hashes([5, 6, 7, 8], 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1], 0), "page_tokens"),
        (([-1], 1), "between 0"),
        (([2**32], 1), "between 0"),
        (([1.5], 1), "integers"),
        (([[1, 2]], 1), "shape"),
        (("text", 1), "flat list"),
        (([1], 1, "text"), "salt"),
    ],
)
def test_bad_input(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        page_hashes(*arguments)
