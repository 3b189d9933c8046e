#!/usr/bin/env bash
# usage: TRTLLM_SOURCE=FOLDER trtllm.sh [PYTEST ARGUMENTS]
# Compares the tests' stand-ins with TensorRT-LLM's source. FOLDER is a checkout, or a site-packages.
set -euo pipefail

if [ ! -d "${TRTLLM_SOURCE:-/nonexistent}/tensorrt_llm" ]; then
  echo "Set TRTLLM_SOURCE to a folder that holds tensorrt_llm: a checkout, or a site-packages." >&2
  exit 2
fi
TRTLLM_SOURCE=$(realpath "$TRTLLM_SOURCE")
cd "$(dirname "$0")/../.."
exec .venv/bin/python -m pytest -m engines tests/engines/test_trtllm_source.py "$@"
