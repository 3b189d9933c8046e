"""Installs the project as users do, outside the checkout. The git URL sees only what is committed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvrouterd_client._protocol.kernel import INSTRUCTION_SETS

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[2]

ROUND_TRIP = """
import sys, numpy, google.protobuf
from kvrouterd_client import Client, page_hashes
kv, hashes = numpy.arange(800.0).reshape(2, 400), page_hashes([1], 1, b"packaging")
with Client(sys.argv[1]) as client:
    cache = client.register(model="m", page_tokens=1, layers=[kv])
    stored, loaded = cache.store(hashes, [0]).result(), cache.load(hashes, [1]).result()
print(google.protobuf.__version__, stored.pages, loaded.pages, *cache._layout.kernel_names)
assert (kv[0] == kv[1]).all()
"""


def environment(folder, python=sys.executable):
    """Returns what runs a program of a new environment, and gives its output."""

    def run(program, *arguments, **variables):
        command = [folder / "env/bin" / program, *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=os.environ | variables)
        assert done.returncode == 0, done.stdout + done.stderr
        run.errors = done.stderr
        return done.stdout

    folder.mkdir(exist_ok=True)
    subprocess.run([python, "-m", "venv", folder / "env"], check=True)
    return run


@pytest.fixture
def run(tmp_path):
    return environment(tmp_path)


def source_of(run, folder, form, project):
    if form == "path":
        return project
    if form == "git":
        return f"git+file://{ROOT}" + ("" if project == ROOT else "#subdirectory=client")
    run("pip", "install", "build")
    run("python", "-m", "build", f"--{form}", "--outdir", folder / "dist", project)
    return next((folder / "dist").iterdir())


@pytest.mark.parametrize("form", ["path", "wheel", "sdist", "git"])
def test_the_demo_runs_on_the_native_kernel_with_no_extras(run, tmp_path, form):
    run("pip", "install", source_of(run, tmp_path, form, ROOT))
    output = " ".join(run("kvrouterd", "demo").split())
    assert "transformers are not installed" in output
    assert f"Copy kernel native, {INSTRUCTION_SETS[0]}" in output and "Bytes identical yes" in output


def test_the_client_is_light_and_accepts_an_old_protobuf(run, fleet):
    run("pip", "install", ROOT / "client", "protobuf==5.29.6", "grpcio==1.71.2", "numpy==1.24.*")
    installed = {line.partition("==")[0] for line in run("pip", "list", "--format=freeze").split()}
    assert installed - {"pip", "setuptools"} == {"kvrouterd-client", "grpcio", "numpy", "protobuf", "xxhash"}
    assert run("python", "-c", ROUND_TRIP, fleet.a.address).split() == [
        "5.29.6",
        "1",
        "1",
        INSTRUCTION_SETS[0],
    ]


@pytest.mark.parametrize("form", ["sdist", "git"])
def test_the_client_builds_its_kernel(run, fleet, tmp_path, form):
    run("pip", "install", source_of(run, tmp_path, form, ROOT / "client"))
    assert run("python", "-c", ROUND_TRIP, fleet.a.address).split()[1:] == ["1", "1", INSTRUCTION_SETS[0]]


def test_one_wheel_serves_python_3_10_and_later(run, fleet, tmp_path):
    wheel = source_of(run, tmp_path, "wheel", ROOT / "client")
    assert "-cp310-abi3-linux_" in wheel.name
    assert shutil.which("micromamba"), "this test gets its Pythons from conda-forge, and needs micromamba"
    for version in ("3.10", "3.14"):
        prefix = tmp_path / f"python{version}"
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"python={version}"],
            check=True,
        )
        run_there = environment(tmp_path / version, prefix / "bin/python")
        run_there("pip", "install", wheel)
        assert run_there("python", "-c", ROUND_TRIP, fleet.a.address).split()[1:] == [
            "1",
            "1",
            INSTRUCTION_SETS[0],
        ]


@pytest.mark.parametrize("compiler", ["/no/such/cc", "false"])
def test_without_a_compiler_the_client_uses_numpy_and_says_so(run, fleet, compiler):
    run("pip", "install", ROOT / "client", CC=compiler)
    assert run("python", "-c", ROUND_TRIP, fleet.a.address).split()[1:] == ["1", "1", "numpy"]
    assert "the native kernel is missing" in run.errors


def test_without_a_compiler_the_daemons_work(run):
    run("pip", "install", ROOT, CC="/no/such/cc")
    output = " ".join(run("kvrouterd", "demo").split())
    assert "Copy kernel numpy" in output and "Bytes identical yes" in output


# `===` excludes a CPU build, so these resolve with the CUDA builds that users get.
@pytest.mark.parametrize(
    ("project", "torch", "cuda"),
    [
        (".", "torch===2.13.0", "13"),
        (".[demo]", "torch===2.13.0", "13"),
        (".[dev]", "torch===2.13.0", "13"),
        ("client", "torch===2.13.0", None),
        (".[demo]", "torch<2.11", "12"),
    ],
)
def test_every_documented_install_resolves_with_the_usual_torch(run, tmp_path, project, torch, cuda):
    arguments = ["--dry-run", "--report", tmp_path / "report", f"{ROOT}/{project}", torch]
    run("pip", "install", *arguments, **{"KVROUTERD_CUDA": "12"} if cuda == "12" else {})
    chosen = [each["metadata"] for each in json.loads((tmp_path / "report").read_text())["install"]]
    versions = {each["name"].replace("_", "-"): each["version"] for each in chosen}
    assert "+" not in versions["torch"] and versions["cuda-bindings"].startswith(cuda or "13")
    assert [name for name in versions if name.startswith("ucxx")] == ([f"ucxx-cu{cuda}"] if cuda else [])


def test_a_node_for_cuda_12_moves_pages(run):
    run("pip", "install", ROOT, KVROUTERD_CUDA="12")
    assert "ucxx-cu12" in run("pip", "list")
    assert "Bytes identical yes" in " ".join(run("kvrouterd", "demo").split())
