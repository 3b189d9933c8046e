#!/usr/bin/env bash
# usage: install_vllm_extras.sh FOLDER
# Makes FOLDER/extras, for the tests of NIXL and of images. The other tests start sooner without these.
set -euo pipefail

# The tests use no part of these wheels that needs the CUDA packages that they ask for.
"$1/venv/bin/uv" pip install --quiet --native-tls --python "$1/venv/bin/python" --target "$1/extras" --no-deps \
  nixl==1.5.2 nixl-cu12==1.5.2 torchvision==0.28.0
# torchvision's compiled operators do not load beside a CPU-only torch. Its image transforms need none of them.
sed -i '/^    _\(autograd\|meta\)_registrations,$/d' "$1/extras/torchvision/__init__.py"
