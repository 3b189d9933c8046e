import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kvrouterd.cli.cluster import free_address
from kvrouterd.cli.demo import report
from kvrouterd_client._protocol.kernel import INSTRUCTION_SETS
from tests.support import eventually

KERNEL_ROW = f"Copy kernel native, {INSTRUCTION_SETS[0]}"


def demo_command(*flags):
    """`python -m kvrouterd demo` on this worker's ports, so that it takes none of another worker's."""
    ports = [int(free_address().partition(":")[2]) for _ in range(16)]
    program = (
        f"import runpy, kvrouterd.cli.cluster as cluster; cluster._ports = iter({ports}); "
        "runpy.run_module('kvrouterd', run_name='__main__')"
    )
    return [sys.executable, "-c", program, "demo", *flags]


def folders_of(demo):
    return list(Path("/dev/shm").glob(f"kvrouterd-{demo.pid}-*"))


def run_demo(*flags):
    with subprocess.Popen(demo_command(*flags), stdout=subprocess.PIPE, text=True) as demo:
        output = " ".join(demo.stdout.read().split())
    assert demo.returncode == 0 and not folders_of(demo)
    return output


@pytest.mark.slow
def test_the_demo_reuses_the_prompt():
    output = run_demo()
    for fact in (
        "x sooner",
        "Tokens reused 2,000 of",
        "92.2 MB",
        "UCX tcp/lo",
        KERNEL_ROW,
        "Tokens identical yes",
    ):
        assert fact in output


def test_without_the_model_it_says_so_and_uses_generated_pages(tmp_path):
    output = run_demo("--model", tmp_path)
    for fact in ("The model is unavailable", "generated pages", KERNEL_ROW, "Bytes identical yes"):
        assert fact in output


def test_ctrl_c_stops_everything(tmp_path):
    with subprocess.Popen(demo_command("--model", tmp_path), stdout=subprocess.DEVNULL) as demo:
        listing = Path(f"/proc/{demo.pid}/task/{demo.pid}/children")
        eventually(lambda: len(listing.read_text().split()) >= 5, timeout_s=90)
        children = listing.read_text().split()
        assert folders_of(demo)
        demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 130
    assert not folders_of(demo)
    assert not [child for child in children if Path(f"/proc/{child}").exists()]


@pytest.mark.parametrize(("output", "moved_bytes", "status"), [([1], 5, 0), ([2], 5, 1), ([1], 0, 1)])
def test_the_exit_status_needs_equal_tokens_and_a_transfer(output, moved_bytes, status):
    cold = {"seconds": 1, "prompt_tokens": 9, "reused_tokens": 8, "output": [1], "text": "[b]"}
    assert report(cold, cold | {"output": output}, moved_bytes, "tcp/lo") == status
