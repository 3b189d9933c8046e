"""Installs the project as users do, outside the checkout. The git URL sees only what is committed."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[2]

ROUND_TRIP = """
import sys, numpy, google.protobuf
from kvrouterd_client import Client, page_hashes
kv, hashes = numpy.arange(8.0).reshape(2, 4), page_hashes([1], 1, b"packaging")
with Client(sys.argv[1]) as client:
    cache = client.register(model="m", page_tokens=1, layers=[kv])
    stored, loaded = cache.store(hashes, [0]).result(), cache.load(hashes, [1]).result()
print(google.protobuf.__version__, stored.pages, loaded.pages)
assert (kv[0] == kv[1]).all()
"""


@pytest.fixture
def run(tmp_path):
    def run(program, *arguments):
        done = subprocess.run(
            [tmp_path / "env/bin" / program, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    return run


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_with_no_extras(run, tmp_path, source):
    if source == "wheel":
        run("pip", "wheel", "--no-deps", ROOT)
    run("pip", "install", next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}")
    output = " ".join(run("kvrouterd", "demo").split())
    assert "transformers are not installed" in output
    assert "Bytes identical yes" in output


def test_the_client_is_light_and_accepts_an_old_protobuf(run, fleet):
    run("pip", "install", ROOT / "client", "protobuf==5.29.6", "grpcio==1.71.2", "numpy==1.24.*")
    installed = {line.partition("==")[0] for line in run("pip", "list", "--format=freeze").split()}
    assert installed - {"pip", "setuptools"} == {"kvrouterd-client", "grpcio", "numpy", "protobuf", "xxhash"}
    assert run("python", "-c", ROUND_TRIP, fleet.a.address).split() == ["5.29.6", "1", "1"]
