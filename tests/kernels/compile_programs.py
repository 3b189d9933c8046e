"""Compiles the Triton programs for an H100, which needs no GPU, and prints what came out."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvrouterd_client._copy import gpu, gpu_programs

POINTERS = {"job": "*i64", "segments": "*i64", "keys": "*u64", "scratch": "*u64", "digests": "*u64"}


def compile_program(program, options):
    constants = {name: value for name, value in options.items() if name in program.arg_names}
    types = {
        name: "constexpr" if name in constants else POINTERS.get(name, "i32") for name in program.arg_names
    }
    # As at a launch, where torch's allocations are aligned.
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(types) if name in POINTERS}
    source = ASTSource(program, types, constants, aligned)
    built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": options["num_warps"]})
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(built.asm["cubin"])
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wide_loads": len(re.findall(r"ld\.global\.v2\.b64", built.asm["ptx"])),
        "wide_stores": len(re.findall(r"st\.global\.v2\.b64", built.asm["ptx"])),
    }


if __name__ == "__main__":
    programs = [
        (gpu_programs.copy_and_sum, gpu.ALIGNED_OPTIONS),
        (gpu_programs.copy_and_sum, gpu.UNALIGNED_OPTIONS),
        (gpu_programs.finish_digests, gpu.FINISH_OPTIONS),
    ]
    print(json.dumps([compile_program(*each) for each in programs]))
