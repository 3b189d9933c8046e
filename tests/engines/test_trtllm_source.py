"""The stand-ins against a copy of TensorRT-LLM, which is read and never imported."""

import os
from pathlib import Path

import pytest

from tests.connectors.trtllm_interface import EXPORTS, SOURCES
from tests.connectors.trtllm_signatures import differences, exported_names

pytestmark = pytest.mark.engines


def source_of(module):
    path = Path(os.environ["TRTLLM_SOURCE"], "tensorrt_llm", *module.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()


@pytest.mark.parametrize("stand_in", SOURCES, ids=lambda stand_in: stand_in.__name__)
def test_a_stand_in_has_the_signatures_of_the_engine(stand_in):
    assert differences(stand_in, source_of(SOURCES[stand_in])) == []


@pytest.mark.parametrize("module", EXPORTS)
def test_a_module_offers_the_functions_that_the_connector_uses(module):
    assert set(EXPORTS[module]) <= exported_names(source_of(module))
