#!/usr/bin/env bash
# usage: install_vllm.sh FOLDER VERSION
# Makes FOLDER/venv: vLLM's own wheel, set up for a CPU with kernels compiled from its own source package.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "$1" && cd "$1"
version=$2 python=$PWD/venv/bin/python uv=$PWD/venv/bin/uv
recipe=$(cat "$root"/scripts/engines/{install_vllm,build_vllm_kernels}.sh | sha256sum)

install() {
  "$uv" pip install --quiet --native-tls --python "$python" ${PIP_FIND_LINKS:+--find-links "$PIP_FIND_LINKS"} "$@"
}

if [ "$(cat installed 2>/dev/null)" != "$recipe" ]; then
  grep -qw avx2 /proc/cpuinfo || { echo "vLLM's CPU kernels need an x86 processor with AVX2." >&2; exit 1; }
  command -v g++ >/dev/null || { echo "Building vLLM's CPU kernels needs g++ 12 or newer." >&2; exit 1; }
  echo "Installing vLLM $version into $PWD. It takes about 5 minutes and 3 GB, once."
  rm -rf installed venv "vllm-$version"
  "$root/.venv/bin/python" -m venv venv
  "$python" -m pip install --quiet uv
  # PyPI has no CPU-only torch for Linux. The default build is larger, and runs on a CPU too.
  torch=torch==2.13.0+cpu
  install "$torch" 2>/dev/null || torch=torch==2.13.0
  install "$torch" 'setuptools>=78.1.1,<81' setuptools-scm setuptools-rust wheel packaging jinja2 regex
  VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version \
    "$python" -m pip download --quiet --no-deps --no-binary vllm --no-build-isolation "vllm==$version"
  tar xf "vllm-$version.tar.gz"
  install --requirements "vllm-$version/requirements/common.txt" numba==0.65.0 "$torch"
  install --no-deps "vllm==$version"
  package=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/vllm

  # The edits below only let vLLM run on a plain CPU. None touches what a connector sees.
  if grep -q VLLM_STANDALONE_CPU_MRV2 "vllm-$version/csrc/cpu/torch_bindings.cpp"; then
    # On x86 it wants triton-cpu, which is not on PyPI. Select the runner that other CPUs use.
    export EXTRA_SOURCES="block_table input_batch topk_topp_sampler" EXTRA_FLAGS=-DVLLM_STANDALONE_CPU_MRV2
    sed -i -e 's/if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:/if False:/' \
      -e 's/return not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86/return not HAS_TRITON/' \
      "$package/platforms/cpu.py"
  fi
  # Let it fork, as it may on a GPU: importing vLLM once instead of in each process halves a start.
  sed -i 's/os.environ\["VLLM_WORKER_MULTIPROC_METHOD"\] = "spawn"/pass/' "$package/platforms/cpu.py"
  # Only the AVX2 kernels are built, so a newer processor must pass for an older one.
  printf 'torch.cpu._is_%s_supported = lambda: False\n' avx512 avx512_bf16 amx_tile >>"$package/platforms/cpu.py"
  "$root/scripts/engines/build_vllm_kernels.sh" "$python" "vllm-$version"
  cp "vllm-$version/_C_AVX2.abi3.so" "$package/"
  rm -rf "vllm-$version" "vllm-$version.tar.gz"
  VLLM_TARGET_DEVICE=cpu "$python" -c 'import torch, vllm._custom_ops; torch.ops._C.cpu_attention_with_kv_cache'
  echo "$recipe" >installed
fi

# The tests put the client itself on the path, so that they run the working tree's.
install --requirements "$root/client/pyproject.toml"
