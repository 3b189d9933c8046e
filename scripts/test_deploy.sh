#!/usr/bin/env bash
# usage: test_deploy.sh [PYTEST ARGUMENTS]
# Installs Helm, a Kubernetes API server, Compose and Prometheus into .tools, and checks deploy/ with them.
set -euo pipefail
cd "$(dirname "$0")/.."

[[ $(id -u) = 0 ]] || { echo "These tests need root, to make network and mount namespaces." >&2 && exit 1; }
command -v micromamba >/dev/null || { echo "These tests need micromamba on the PATH." >&2 && exit 1; }
if ! command -v ip >/dev/null || ! command -v curl >/dev/null || ! command -v systemd-analyze >/dev/null; then
  apt-get -qq update && apt-get -qq install -y curl iproute2 systemd
fi
tools=$PWD/.tools/deploy
if [[ ! -e $tools/.installed ]]; then
  micromamba create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge \
    docker-compose etcd grpcurl kubernetes-client kubernetes-helm kubernetes-server
  # Unpacked, since installing it would start a service.
  apt-get -qq update
  (cd "$tools" && apt-get -qq download prometheus && dpkg --extract prometheus_*.deb . && rm prometheus_*.deb)
  touch "$tools/.installed"
fi
PATH=$PATH:$tools/bin:$tools/usr/bin exec .venv/bin/python -m pytest -m deploy "${@:-tests/deploy}"
