#!/usr/bin/env bash
# usage: guest.sh --init boot_systemd.sh PREFIX COMMAND...
# Boots systemd in the guest with PREFIX at /opt/kvrouterd, runs COMMAND as a service, and powers off.
set -euo pipefail
[[ $$ = 1 && -e /run/host/start.sh ]] || { echo "$0 runs only as the first process of guest.sh." >&2 && exit 2; }

mkdir -p /opt/kvrouterd
mount --bind "$1" /opt/kvrouterd
# The guest sees the machine's files, but must not take over its services, its disks or its own kvrouterd.
rm -rf /.dockerenv /etc/fstab /etc/kvrouterd /etc/systemd/system
mkdir /etc/systemd/system
# They would run again at each reload.
rm -rf /lib/systemd/system-generators
# The first would empty /tmp, which may hold the checkout.
for unit in systemd-tmpfiles-setup.service ldconfig.service systemd-journal-flush.service timers.target; do
  ln -s /dev/null "/etc/systemd/system/$unit"
done
echo 0123456789abcdef0123456789abcdef >/etc/machine-id

{
  printf 'export PATH=%q HOME=/root LANG=C.UTF-8\ncd %q\n' "$PATH" "$PWD"
  echo "$(printf '%q ' "${@:2}")"
  echo 'echo $? >/run/host/status'
} >/run/command.sh
cat >/etc/systemd/system/command.service <<'END'
[Unit]
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
ExecStart=/bin/bash /run/command.sh
StandardOutput=tty
END
# Emulation starts a daemon many times more slowly.
printf '[Manager]\nDefaultTimeoutStartSec=10min\n' >/etc/systemd/system.conf
exec /lib/systemd/systemd --unit=command.service --show-status=no
