#!/bin/bash
# Runs a command in a stand-in for a Kubernetes Pod that was granted CAP_SYS_ADMIN and nothing else.
# Usage: pod.sh COMMAND...
#
# The root is a throw-away overlay of this machine's. Only writes to the repository last.
set -euo pipefail

readonly CAPABILITIES=-all,+audit_write,+chown,+dac_override,+fowner,+fsetid,+kill,+mknod,+net_bind_service,+net_raw,+setfcap,+setgid,+setpcap,+setuid,+sys_chroot,+sys_admin
readonly MASKED=(/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats /proc/sched_debug
    /proc/scsi /proc/timer_list /proc/timer_stats /sys/devices/virtual/powercap /sys/firmware)
readonly READ_ONLY=(/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger)
readonly EMPTY_DIR=/scratch

script=$(realpath "$0")
repository=$(realpath "$(dirname "$script")/../..")

mount_root() {
    local layers=$1 path
    # A layer may not lie inside the lower directory's own file system.
    mount -t tmpfs layers "$layers"
    mkdir "$layers/upper" "$layers/work"
    mount -t overlay overlay -o "lowerdir=/,upperdir=$layers/upper,workdir=$layers/work" "$root"
    # An overlay hides the mounts beneath its lower directory, where toolchains may live.
    for path in /home /opt /usr/local "$HOME"; do
        if mountpoint -q "$path"; then mount --rbind --mkdir "$path" "$root$path"; fi
    done
    mount --rbind --mkdir "$repository" "$root$repository"
}

mount_dev() {
    local node
    mount -t tmpfs -o nosuid,mode=755,size=64m tmpfs "$root/dev"
    for node in full null random tty urandom zero; do cp -a "/dev/$node" "$root/dev/"; done
    mount --mkdir -t devpts -o nosuid,noexec,newinstance,ptmxmode=666,mode=620,gid=5 devpts "$root/dev/pts"
    mount --mkdir -t tmpfs -o nosuid,nodev,noexec,size=64m shm "$root/dev/shm"
    mount --mkdir -t mqueue -o nosuid,nodev,noexec mqueue "$root/dev/mqueue"
    ln -s pts/ptmx "$root/dev/ptmx"
    ln -s /proc/self/fd "$root/dev/fd"
    ln -s /proc/self/fd/0 "$root/dev/stdin"
    ln -s /proc/self/fd/1 "$root/dev/stdout"
    ln -s /proc/self/fd/2 "$root/dev/stderr"
}

mount_proc_and_sys() {
    local path
    mount -t proc -o nosuid,nodev,noexec proc "$root/proc"
    mount -t sysfs -o ro,nosuid,nodev,noexec sysfs "$root/sys"
    for path in "${READ_ONLY[@]}"; do
        if [[ -e $root$path ]]; then mount --bind -o ro,nosuid,nodev,noexec "$root$path" "$root$path"; fi
    done
    for path in "${MASKED[@]}"; do
        if [[ -d $root$path ]]; then
            mount -t tmpfs -o ro tmpfs "$root$path"
        elif [[ -e $root$path ]]; then
            mount --bind "$root/dev/null" "$root$path"
        fi
    done
}

enter() {
    local state=$1 directory=$PWD
    shift
    root=$state/root
    mount_root "$state/layers"
    mount_dev
    mount_proc_and_sys
    mount --bind --mkdir "$state/empty-dir" "$root$EMPTY_DIR"
    ip link set lo up
    cd "$root"
    pivot_root . .
    umount --lazy --no-canonicalize .
    cd "$directory"
    export TMPDIR=$EMPTY_DIR ISOEXEC_TEST_HOST=pod
    # The shell stays as PID 1 to reap orphans, as a Pod's pause container does.
    exec setpriv --bounding-set "$CAPABILITIES" --inh-caps -all bash -c '"$@"; exit' pause "$@"
}

PATH=$PATH:/usr/sbin:/sbin
if [[ $$ == 1 && ${1-} == --inside ]]; then
    enter "${@:2}"
elif (($# == 0 || EUID != 0)); then
    echo "usage, as root: $0 COMMAND..." >&2
    exit 2
fi

state=$(mktemp -d "${TMPDIR:-/var/tmp}/isoexec-pod.XXXXXX")
trap 'rm -rf --one-file-system "$state"' EXIT
mkdir "$state/root" "$state/layers"
mkdir -m 777 "$state/empty-dir"
setpriv --pdeathsig KILL unshare --mount --pid --net --uts --ipc --kill-child --mount-proc "$script" --inside "$state" "$@"
