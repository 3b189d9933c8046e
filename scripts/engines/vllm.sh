#!/usr/bin/env bash
# usage: [VLLM_VERSIONS="0.33.0 0.35.0"] vllm.sh [PYTEST ARGUMENTS]
set -euo pipefail
cd "$(dirname "$0")/../.."

for version in ${VLLM_VERSIONS:-0.33.0 0.35.0}; do
  folder=${XDG_CACHE_HOME:-$HOME/.cache}/kvrouterd-engines/vllm-$version
  scripts/engines/install_vllm.sh "$folder" "$version"
  scripts/engines/install_vllm_extras.sh "$folder"
  echo "Testing vLLM $version"
  # The connector refuses HiSparse before 0.35.
  [[ $version = 0.33.* ]] && left_out=(--deselect tests/engines/test_vllm_hisparse.py) || left_out=()
  KVROUTERD_TEST_VLLM=$folder/venv .venv/bin/python -m pytest -m engines tests/engines/test_vllm*.py "${left_out[@]}" "$@"
done
