#!/bin/bash
# Runs a command as root on Debian 12's kernel (Linux 6.1) under QEMU, and exits with its code.
# Usage: [ISOEXEC_VM_TIMEOUT=SECONDS] vm.sh COMMAND...
#
# The guest has cgroup v2 controllers, no network but loopback, and this machine's files under a
# throw-away overlay. The status is 124 after a timeout and 125 if the guest gave none.
set -euo pipefail

if (($# == 0)); then
    echo "usage: $0 COMMAND..." >&2
    exit 2
fi

hosts=$(dirname "$(realpath "$0")")
cache=$(realpath -m "$hosts/../../target/vm")
unpacked=$cache/unpacked
seconds=${ISOEXEC_VM_TIMEOUT:-900}

write_job() {
    declare -p PATH HOME "${!ISOEXEC_@}" "${!RUST@}" "${!CARGO_@}"
    echo 'export TMPDIR=/scratch ISOEXEC_TEST_HOST=vm LANG=C.UTF-8'
    echo 'ulimit -n 65536'
    echo "cd ${PWD@Q} && exec ${*@Q}"
}

# Without RDRAND the guest has no entropy, and the first use of /dev/random never returns.
boot() {
    local root=$unpacked/qemu
    local libraries=$root/usr/lib/x86_64-linux-gnu
    QEMU_MODULE_DIR=$libraries/qemu timeout --foreground --kill-after=5 "$seconds" \
        setpriv --pdeathsig KILL \
        "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$root/usr/bin/qemu-system-x86_64" \
        -L "$root/usr/share/qemu" -L "$root/usr/share/seabios" \
        -accel tcg -cpu qemu64,+rdrand -smp 2 -m 4G -nodefaults -no-user-config -nic none -display none -no-reboot \
        -kernel "$unpacked/vmlinuz" -initrd "$run/initramfs.cpio" \
        -append 'console=ttyS0 quiet panic=-1 cgroup_no_v1=all mitigations=off' \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
        -drive "file=$run/disk,format=raw,if=virtio,cache=unsafe" \
        -serial "file:$run/console" -device virtio-serial \
        -chardev file,id=output,path=/dev/stdout -device virtserialport,chardev=output,nr=1 \
        -chardev "file,id=status,path=$run/status" -device virtserialport,chardev=status,nr=2
}

mkdir -p "$cache"
(
    flock 9
    [[ $unpacked -nt $hosts/vm-fetch.sh ]] || "$hosts/vm-fetch.sh" "$unpacked" >&2
) 9>"$cache/lock"

run=$(mktemp -d "$cache/run.XXXXXX")
trap 'rm -rf "$run"' EXIT
cp -a "$unpacked/initramfs" "$run/"
install "$hosts/vm-init.sh" "$run/initramfs/init"
write_job "$@" >"$run/initramfs/job"
(cd "$run/initramfs" && find . | bin/busybox cpio -o -H newc >../initramfs.cpio)
PATH=$PATH:/usr/sbin:/sbin mkfs.ext4 -q -E lazy_journal_init=1 "$run/disk" 16G >/dev/null

qemu_status=0
# QEMU reopens its standard output, which only a pipe is sure to survive.
boot </dev/null | cat || qemu_status=$?
if [[ -s $run/status ]]; then exit "$(<"$run/status")"; fi
tail -n 40 "$run/console" >&2 || true
if ((qemu_status == 124)); then
    echo "$0: the command did not end within $seconds s" >&2
    exit 124
fi
echo "$0: the guest ended without an exit code" >&2
exit 125
