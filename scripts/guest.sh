#!/usr/bin/env bash
# Runs a command as root under Debian 12's 6.1 kernel, in QEMU, and exits with its status.
#
#   scripts/guest.sh --virtual-time .venv/bin/warpbench run netem --link netem
#
# The guest sees this machine's files. What it writes is thrown away, except in the checkout. It
# has no network but its own. x86_64 only.
#
# With --virtual-time the guest has one CPU, and its clock advances 1 ns for each instruction. Timing
# then holds however slow or busy the host is. Use it to measure anything without KVM.
#
#   GUEST_KERNEL_DEB  a linux-image package to boot. Default: 6.1 from apt, which needs Debian 12
#   GUEST_CACHE       where the unpacked kernel is kept. Default: .tools/guest
#   GUEST_CPUS        default 2
#   GUEST_QEMU_ARGS   more arguments for QEMU, such as "-accel kvm -cpu host"
set -euo pipefail

fail() {
    echo "guest: $*" >&2
    exit 1
}

processor=(-smp "${GUEST_CPUS:-2}")
if [ "${1:-}" = --virtual-time ]; then
    processor=(-smp 1 -icount shift=0,sleep=off)
    shift
fi
[ $# -gt 0 ] || fail "give a command to run, such as: scripts/guest.sh uname -r"
[ "$(uname -m)" = x86_64 ] || fail "this script needs an x86_64 machine"
for program in qemu-system-x86_64 busybox cpio; do
    command -v $program >/dev/null ||
        fail "$program is missing: apt-get install qemu-system-x86 busybox-static cpio"
done
busybox=$(command -v busybox)
! ldd "$busybox" >/dev/null 2>&1 || fail "busybox must be static: apt-get install busybox-static"

checkout=$(cd "$(dirname "$0")/.." && pwd -P)
cache=${GUEST_CACHE:-$checkout/.tools/guest}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

unpack_kernel() {
    local package=${GUEST_KERNEL_DEB:-} name
    if [ -z "$package" ]; then
        name=$(apt-cache depends linux-image-amd64 | grep -om1 'linux-image-6\.1\.[^ ]*') ||
            fail "apt offers no 6.1 kernel: run apt-get update, or set GUEST_KERNEL_DEB"
        (cd "$scratch" && apt-get -qq -oAPT::Sandbox::User=root download "$name")
        package=$(echo "$scratch"/*.deb)
    fi
    mkdir -p "$cache"
    dpkg-deb --extract "$package" "$cache"
    [ -e "$cache/lib" ] || ln -s usr/lib "$cache/lib"
    "$busybox" depmod -b "$cache" "$(basename "$cache"/lib/modules/*)"
    touch "$cache/complete"
}

# Only what it takes to reach the host's files. The other modules load from there on demand.
copy_boot_modules() {
    local wanted='/(virtio_pci|9pnet_virtio|9p)\.ko[^:]*:' file
    grep -E "$wanted" "$modules/modules.dep" | tr -s ': ' '\n' | sort -u | while read -r file; do
        install -D "$modules/$file" "$initrd/lib/modules/$release/$file"
    done
    cp "$modules"/modules.* "$initrd/lib/modules/$release/"
}

[ -e "$cache/complete" ] || unpack_kernel
modules=$(realpath "$cache"/lib/modules/*)
release=$(basename "$modules")
initrd=$scratch/initrd
install -D "$busybox" "$initrd/bin/busybox"
mkdir "$initrd/sbin" "$scratch/exchange"
ln -s ../bin/busybox "$initrd/sbin/modprobe"
copy_boot_modules

{
    printf 'export PATH=%q HOME=/root LANG=C.UTF-8 TERM=dumb CI=%q\n' "$PATH" "${CI:-}"
    printf 'cd %q && exec' "$(pwd -P)"
    printf ' %q' "$@"
} >"$scratch/exchange/command"
printf %s "$checkout" >"$initrd/checkout-path"

cat >"$initrd/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
trap 'sync; poweroff -f' EXIT
set -e
share() { mkdir -p "$2"; mount -t 9p -o "trans=virtio,msize=512000,$3" "$1" "$2"; }
mkdir -p /proc /scratch /root
mount -t proc proc /proc
modprobe -a virtio_pci 9pnet_virtio 9p
share modules "/lib/modules/$(uname -r)" ro,cache=loose
share host /host ro,cache=loose
mount -t tmpfs tmpfs /scratch
mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work overlay /root
share checkout "/root$(cat /checkout-path)" cache=loose
mount -t proc proc /root/proc
mount -t sysfs sysfs /root/sys
mount -t bpf bpf /root/sys/fs/bpf
mount -t devtmpfs devtmpfs /root/dev
mount -t tmpfs tmpfs /root/run
mkdir /root/dev/shm /root/dev/pts
mount -t tmpfs tmpfs /root/dev/shm
mount -t devpts devpts /root/dev/pts
ln -s /proc/self/fd /root/dev/fd
share exchange /root/run/guest cache=none
modprobe -a tun tcp_bbr
ip link set lo up
stty -onlcr
status=0
chroot /root /bin/bash /run/guest/command </root/dev/null || status=$?
echo $status >/root/run/guest/status
INIT
chmod +x "$initrd/init"
(cd "$initrd" && find . | cpio --quiet -o -H newc) >"$scratch/initrd.cpio"

shares=()
share() { shares+=(-virtfs "local,mount_tag=$1,path=${2//,/,,},security_model=none,multidevs=remap$3"); }
share host / ,readonly=on
share modules "$modules" ,readonly=on
share checkout "$checkout" ""
share exchange "$scratch/exchange" ""
read -ra extra <<<"${GUEST_QEMU_ARGS:-}"

qemu-system-x86_64 -nodefaults -display none -serial stdio -no-reboot -nic none \
    -m 2048 "${processor[@]}" -cpu Nehalem "${shares[@]}" "${extra[@]}" \
    -kernel "$cache/boot/vmlinuz-$release" -initrd "$scratch/initrd.cpio" \
    -append "console=ttyS0 loglevel=0 panic=-1 mitigations=off tsc=reliable cryptomgr.notests" \
    </dev/null

[ -s "$scratch/exchange/status" ] || fail "the guest ended before the command did"
exit "$(cat "$scratch/exchange/status")"
