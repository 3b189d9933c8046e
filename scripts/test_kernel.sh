#!/usr/bin/env bash
# usage: test_kernel.sh sanitizers|aarch64
# Builds the native kernel another way, in a copy of the client, and runs its tests on that build.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d) && trap 'rm -rf "$work"' EXIT
cp -r client/kvrouterd_client "$work"
kernel=$work/kvrouterd_client/_protocol/_kernel.abi3.so
rm -f "$kernel"
export PYTHONPATH=$work
tests=(-m pytest --noconftest -p no:cacheprovider -W ignore::pytest.PytestConfigWarning tests/kernels/test_native.py)

need() {
  command -v "$1" >/dev/null || { [ "$(id -u)" = 0 ] && apt-get -qq update && apt-get -qq install -y "${@:2}"; } ||
    { echo "This needs $1: install ${*:2} with your package manager." >&2 && exit 1; }
}

case ${1:-} in
  sanitizers)
    .venv/bin/python client/kernel/build.py "$kernel" -g -Werror -fsanitize=address,undefined -fno-sanitize-recover=all
    # Python itself never frees all its memory, so the leak check is off.
    LD_PRELOAD="$(${CC:-cc} -print-file-name=libasan.so) $(${CC:-cc} -print-file-name=libstdc++.so)" \
      ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc KERNEL_EXAMPLES=${KERNEL_EXAMPLES:-2000} \
      .venv/bin/python "${tests[@]}" tests/kernels/test_router_steps.py --capture=no
    ;;
  aarch64)
    need qemu-aarch64 qemu-user
    need aarch64-linux-gnu-gcc gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    arm=$PWD/.tools/aarch64
    if [ ! -e "$arm/installed" ]; then
      command -v micromamba >/dev/null || { echo "This needs micromamba, for an aarch64 Python." >&2 && exit 1; }
      rm -rf "$arm"
      micromamba create -q -y -p "$arm" -c conda-forge --platform linux-aarch64 --no-pyc python=3.11
      .venv/bin/pip install --quiet --target "$arm/packages" --only-binary :all: --python-version 3.11 \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 grpcio hypothesis numpy protobuf pytest xxhash
      touch "$arm/installed"
    fi
    CC=aarch64-linux-gnu-gcc .venv/bin/python client/kernel/build.py "$kernel" -Werror
    PYTHONPATH=$work:$arm/packages QEMU_LD_PREFIX=/usr/aarch64-linux-gnu qemu-aarch64 "$arm/bin/python3.11" "${tests[@]}"
    ;;
  *) echo "usage: $0 sanitizers|aarch64" >&2 && exit 2 ;;
esac
