#!/usr/bin/env bash
# usage: guest.sh soft_roce.sh COMMAND...
# Gives a guest the RDMA devices rxe0 and rxe1, each alone on a network of its own, and runs COMMAND.
set -euo pipefail
[[ -e /run/host/start.sh ]] || { echo "$0 changes the network, so it runs only under guest.sh." >&2 && exit 1; }
subnets=(192.0.2 198.51.100)
for index in "${!subnets[@]}"; do
  ip address add "${subnets[index]}.1/24" dev "eth$index"
  ip link set "eth$index" mtu 4200 up
  rdma link add "rxe$index" type rxe netdev "eth$index"
done
timeout 30 sh -c "until [ \$(rdma link | grep -c ACTIVE) = ${#subnets[@]} ]; do sleep 0.1; done"
# As udev would.
chmod 666 /dev/infiniband/uverbs*
ulimit -l unlimited
exec "$@"
