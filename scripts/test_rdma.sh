#!/usr/bin/env bash
# usage: [TEST_PYTHON=.venv/bin/python] test_rdma.sh [PYTEST ARGUMENTS]
# Runs tests/rdma with conda-forge's UCX: on this machine's RDMA devices, or else on soft-RoCE in a guest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${TEST_PYTHON:-.venv/bin/python}
ucx=$PWD/.tools/rdma/ucx

if [[ ! -e $ucx/.installed ]]; then
  command -v micromamba >/dev/null || { echo "These tests need micromamba on the PATH." >&2 && exit 1; }
  rm -rf "$ucx"
  # The version that deploy/install.sh installs.
  micromamba create --quiet --yes --prefix "$ucx" --override-channels --channel conda-forge \
    "$(grep -oE 'ucx=[0-9.]+' deploy/install.sh)"
  touch "$ucx/.installed"
fi
tests=(env "LD_LIBRARY_PATH=$ucx/lib" RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=1 "PYTHONPATH=${PYTHONPATH:-}"
  "$python" -m pytest -m rdma -rs -p no:cacheprovider "${@:-tests/rdma}")

if ! PATH=$PATH:/usr/sbin:/sbin command -v rdma >/dev/null; then
  [[ $(id -u) = 0 ]] && apt-get -qq update && apt-get -qq install -y iproute2 ||
    { echo "These tests need the rdma command: install iproute2 with your package manager." >&2 && exit 1; }
fi
if compgen -G '/sys/class/infiniband/*' >/dev/null; then
  exec "${tests[@]}"
fi
# Compiles the modules here, which takes many times longer under emulation.
env -u PYTHONDONTWRITEBYTECODE "${tests[@]}" --collect-only --quiet --quiet >/dev/null || true
GUEST_MODULES="e1000 crc32_generic rdma_rxe" exec scripts/guest.sh scripts/soft_roce.sh "${tests[@]}"
