#!/usr/bin/env bash
# usage: [KVROUTERD_CUDA=12] install.sh PREFIX [gpu]
# Installs kvrouterd into PREFIX with a Python of its own and conda-forge's UCX, which has the InfiniBand
# modules that the wheel's lacks. RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=1 makes a node use it.
set -euo pipefail
[[ $# = 1 || ($# = 2 && $2 = gpu) ]] || { echo "usage: $0 PREFIX [gpu]" >&2 && exit 2; }
command -v micromamba >/dev/null || { echo "$0 needs micromamba on the PATH" >&2 && exit 1; }
prefix=$(realpath -m "$1") source=$(realpath "$(dirname "$0")/..")

# UCXX's builds for CUDA 12 and 13 share their files, so an upgrade stays with the one that is there.
installed=$("$prefix/bin/python" -m pip list --format=freeze 2>/dev/null | sed -nE 's/^ucxx[-_]cu([0-9]+)=.*/\1/p' || true)
[[ $installed != *$'\n'* ]] || { echo "$prefix has UCXX for two CUDAs: remove it" >&2 && exit 1; }
export KVROUTERD_CUDA=${KVROUTERD_CUDA:-${installed:-13}}
[[ $KVROUTERD_CUDA = "${installed:-$KVROUTERD_CUDA}" ]] ||
  { echo "$prefix is for CUDA $installed: remove it, or choose another PREFIX" >&2 && exit 1; }

packages=(python=3.12 pip ucx=1.22) requirements=("${source}[gateway,object-store,tracing]")
if [[ $# = 2 ]]; then
  # torch, UCXX and the runtime must be for one CUDA. PyPI's last torch for CUDA 12 is 2.10.
  packages+=(cuda-cudart "cuda-version=$KVROUTERD_CUDA")
  [[ $KVROUTERD_CUDA = 12 ]] && requirements+=('torch<2.11') || requirements+=('torch>=2.11')
fi
[[ -d $prefix/conda-meta ]] && action=install || action=create
micromamba "$action" --quiet --yes --always-copy --prefix "$prefix" --override-channels --channel conda-forge "${packages[@]}"
"$prefix/bin/python" -m pip install --quiet --no-cache-dir --root-user-action=ignore "${requirements[@]}"
"$prefix/bin/python" -c 'import kvrouterd_client._protocol._kernel' 2>/dev/null ||
  echo "The native kernel was not built, so copies will use numpy. It needs cc." >&2
