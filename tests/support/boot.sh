# Process 1 of a Machine (machine.py), in its new namespaces: ROOT SCRATCH [OUTSIDE INSIDE]...
set -eu
root=$1
cd "$2"
shift 2

mkdir upper work merged
mount -t overlay -o "lowerdir=$root,upperdir=upper,workdir=work" overlay merged
cd merged
mount --bind ../shared mnt
while [ $# -gt 0 ]; do
    mkdir -p ".$2"
    mount --bind -o ro "$1" ".$2"
    shift 2
done

mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
[ ! -e proc/sysrq-trigger ] || mount --bind -o ro proc/sysrq-trigger proc/sysrq-trigger
# These belong to the network namespace.
for directory in ipv4 ipv6; do
    mount --bind proc/sys/net/$directory proc/sys/net/$directory
    mount -o remount,bind,rw proc/sys/net/$directory
done
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs dev
for device in null zero full random urandom; do cp -a /dev/$device dev/; done
mkdir dev/pts dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx

mkdir .host
pivot_root . .host
umount -l /.host
rmdir /.host
echo 127.0.0.1 localhost >/etc/hosts
: >/etc/resolv.conf
ln -s /dev/null /etc/systemd/system/timers.target
mount --make-rshared /
exec setpriv --bounding-set=-sys_time,-sys_module,-sys_boot,-sys_rawio,-audit_control,-audit_read \
    /lib/systemd/systemd --unit=basic.target
