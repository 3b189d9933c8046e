"""The connector has its stand-ins' signatures, and the comparison with a source notices a change."""

import importlib
import inspect

import pytest

from tests.connectors import trtllm_interface
from tests.connectors.trtllm_interface import SOURCES, install_stand_ins
from tests.connectors.trtllm_signatures import differences

SOURCE = inspect.getsource(trtllm_interface)


@pytest.mark.parametrize(
    ("module", "name"),
    [("_scheduler", "KvrouterdScheduler"), ("_worker", "KvrouterdWorker"), ("_transceiver", "Transceiver")],
)
def test_the_connector_takes_the_parameters_of_its_base(monkeypatch, module, name):
    install_stand_ins(monkeypatch.setitem)
    ours = getattr(importlib.import_module(f"kvrouterd_client.connectors.trtllm.{module}"), name)
    assert not inspect.isabstract(ours)
    for member, method in vars(ours.__base__).items():
        if inspect.isfunction(method):
            parameters = inspect.signature(getattr(ours, member)).parameters
            assert list(parameters) == list(inspect.signature(method).parameters), member


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            "def wait_for_save(self, stream)",
            "def wait_for_save(self, stream, event=None)",
            "takes (self, stream, event)",
        ),
        ("def request_reset(", "def request_paused(", "request_reset is not a method"),
        ("    def shutdown(", "    @abstractmethod\n    def shutdown(", "shutdown is abstract"),
        ("    window_size:", "    window:", "window_size is not an attribute"),
        ("    cancelled_requests: list\n", "", "GenTransferStatus has the fields"),
        ("def get_unique_rid(", "def request_id(", "get_unique_rid is not defined"),
    ],
)
def test_a_change_in_the_source_is_noticed(old, new, expected):
    changed = SOURCE.replace(old, new)
    found = [line for stand_in in SOURCES for line in differences(stand_in, changed)]
    assert found and all(expected in line for line in found), found
