#!/usr/bin/env bash
# Usage: machine.sh KERNEL ROOT PYTHON_ARGUMENTS...
# Boots an emulated Cortex-A76, runs Python there in a copy of the tests, and exits as it did.
set -euo pipefail
kernel=$1 root=$2
shift 2
stage=$(mktemp -d "$root/../machine.XXXXXX")
trap 'rm -r "$stage"' EXIT

cp -al "$root" "$stage/root"
mkdir -p "$stage/root"/{dev,proc,sys,tmp,root,project}
cp -a pyproject.toml tests "$stage/root/project"
cat >"$stage/root/init" <<END
#!/bin/busybox sh
set -o pipefail
export PATH=/usr/bin:/bin HOME=/root USER=root LANG=C.UTF-8
busybox mount -t proc proc /proc
busybox mount -t sysfs sysfs /sys
busybox mkdir /dev/shm && busybox mount -t tmpfs tmpfs /dev/shm
busybox ip link set lo up
cd /project
echo "Linux \$(busybox uname -rm), \$(busybox grep -m1 KernelPageSize /proc/self/smaps)"
python3 $(printf '%q ' "$@") </dev/null 2>&1 | busybox cat
echo "exit status \$?"
busybox poweroff -f
END
chmod +x "$stage/root/init"
PATH=$PATH:/usr/sbin mke2fs -q -t ext4 -O ^has_journal -d "$stage/root" "$stage/drive" 8G

qemu-system-aarch64 -machine virt -cpu cortex-a76 -smp 2 -m 4G -nographic -no-reboot -nic none \
    -kernel "$kernel" -append "root=/dev/vda rw init=/init quiet panic=-1" \
    -drive "file=$stage/drive,format=raw,if=none,id=drive,cache=unsafe" \
    -device virtio-blk-device,drive=drive </dev/null | tee "$stage/console"
grep -q '^exit status 0\b' "$stage/console"
