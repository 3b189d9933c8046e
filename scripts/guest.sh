#!/usr/bin/env bash
# usage: [GUEST_LIMIT_S=1800] [GUEST_MEMORY_MIB=4096] [GUEST_MODULES="NAME..."] guest.sh COMMAND...
# Runs COMMAND as root, in this folder, in a QEMU guest with Debian's kernel, and exits with its status.
# The guest has two NUMA nodes, each with a CPU and a NIC that is plugged into nothing, so it has no network.
# It sees this machine's files, and what it writes is lost with it. GUEST_MODULES are loaded into its kernel.
# With --init in front, COMMAND is the guest's first process. It must write /run/host/status, and power off.
set -euo pipefail
tools=$(realpath "$(dirname "$0")/..")/.tools/guest
node_mib=$((${GUEST_MEMORY_MIB:-4096} / 2))
PATH=$PATH:/usr/sbin:/sbin

fail() {
  echo "$*" >&2
  exit 1
}

need() {
  command -v "$1" >/dev/null && return
  [[ $(id -u) = 0 ]] && apt-get -qq update && apt-get -qq install -y --no-install-recommends "$2" && return
  fail "The guest needs $1: install $2 with your package manager."
}

# Unpacked and not installed, so that this machine's own boot is left alone.
unpack_kernel() (
  command -v apt-get >/dev/null || fail "The guest needs Debian's kernel, which only apt-get can fetch."
  [[ $(id -u) != 0 ]] || apt-get -qq update
  rm -rf "$tools"
  mkdir -p "$tools"
  cd "$tools"
  kernel=$(apt-cache depends linux-image-amd64 | awk '/Depends/ && !found++ {print $2}')
  [[ $kernel ]] || fail "The guest needs the package linux-image-amd64, which apt does not know."
  apt-get -qq download "$kernel" busybox-static
  for package in *.deb; do
    dpkg-deb --extract "$package" .
    rm "$package"
  done
  [[ -d lib ]] || ln -s usr/lib lib
  [[ -d bin ]] || ln -s usr/bin bin
  depmod --basedir . "$(ls lib/modules)"
  touch .installed
)

write_initramfs() {
  local root=$work/initramfs module
  mkdir -p "$root"/{bin,modules,lower,changes,root}
  cp "$tools/bin/busybox" "$root/bin/"
  # shellcheck disable=SC2086
  modprobe --dirname "$tools" --set-version "$(ls "$tools/lib/modules")" --show-depends --all \
    virtio_pci 9pnet_virtio 9p overlay ${GUEST_MODULES:-} >"$work/modules"
  for module in $(awk '$1 == "insmod" && !seen[$2]++ {print $2}' "$work/modules"); do
    cp "$module" "$root/modules/"
    basename "$module" >>"$root/order"
  done
  cat >"$root/init" <<'END'
#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
for module in $(cat /order); do insmod "/modules/$module"; done
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,ro,cache=loose files /lower
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/lower,upperdir=/changes/upper,workdir=/changes/work root /root
mount -t proc proc /root/proc
mount -t sysfs sys /root/sys
mount -t devtmpfs dev /root/dev
mount -t tmpfs run /root/run
mkdir /root/dev/shm /root/run/host
ln -s /proc/self/fd /root/dev/fd
mount -t tmpfs -o size=80% shm /root/dev/shm
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 shared /root/run/host
exec switch_root /root /bin/bash /run/host/start.sh
END
  chmod +x "$root/init"
  (cd "$root" && find . | "$tools/bin/busybox" cpio -o -H newc 2>/dev/null) >"$work/initramfs.cpio"
}

write_start() {
  printf 'export PATH=%q HOME=/root LANG=C.UTF-8\n' "$PATH"
  printf 'cd %q\n' "$PWD"
  if [[ $1 = --init ]]; then
    echo "exec $(printf '%q ' "${@:2}")"
  else
    printf '%q ip link set lo up\n' "$tools/bin/busybox"
    echo "$(printf '%q ' "$@")"
    echo 'echo $? >/run/host/status'
    printf '%q poweroff -f\n' "$tools/bin/busybox"
  fi
}

[[ $# != 0 ]] || { sed -n '2,6s/^# //p' "$0" >&2 && exit 2; }
[[ $(uname -m) = x86_64 ]] || fail "The guest runs this machine's programs, so it needs an x86-64 machine."
need qemu-system-x86_64 qemu-system-x86
need modprobe kmod
[[ -e $tools/.installed ]] || unpack_kernel

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/shared"
write_initramfs
write_start "$@" >"$work/shared/start.sh"
machine=(-smp 2,sockets=2 -m $((2 * node_mib)))
for node in 0 1; do
  machine+=(-object "memory-backend-ram,id=memory$node,size=${node_mib}M")
  machine+=(-numa "node,nodeid=$node,cpus=$node,memdev=memory$node")
  machine+=(-device "pxb,id=bus$node,bus=pci.0,bus_nr=$((16 + 16 * node)),numa_node=$node")
  machine+=(-netdev "hubport,id=nowhere$node,hubid=$node" -device "e1000,bus=bus$node,netdev=nowhere$node,romfile=")
done
# Emulated and not under KVM, which containers and nested machines seldom have in working order.
timeout --foreground "${GUEST_LIMIT_S:-1800}" qemu-system-x86_64 -nic none -accel tcg -cpu max "${machine[@]}" \
  -display none -monitor none -serial stdio -no-reboot \
  -kernel "$tools"/boot/vmlinuz-* -initrd "$work/initramfs.cpio" \
  -append "console=ttyS0 quiet panic=-1 mitigations=off" \
  -fsdev local,id=files,path=/,security_model=none,readonly=on,multidevs=remap \
  -device virtio-9p-pci,bus=pci.0,fsdev=files,mount_tag=files \
  -fsdev "local,id=shared,path=$work/shared,security_model=none" \
  -device virtio-9p-pci,bus=pci.0,fsdev=shared,mount_tag=shared </dev/null ||
  fail "The guest did not start, or was still running after ${GUEST_LIMIT_S:-1800} s."
[[ -e $work/shared/status ]] || fail "The guest stopped before its command ended."
exit "$(cat "$work/shared/status")"
