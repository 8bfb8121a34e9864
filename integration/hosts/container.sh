#!/bin/bash
# Does what kubelet and runc do with a container's cgroup. Only for the test VM.
# Usage: container.sh run CGROUP COMMAND...        starts a container's PID 1
#        container.sh exec CGROUP PID COMMAND...   adds a process to the container whose first process is PID
#
# The container has PID, mount and cgroup namespaces, a read-only cgroup mount and the manifest's capabilities.
set -euo pipefail

[[ ${ISOEXEC_TEST_HOST-} == vm ]]
granted=$(sed -n 's/^ *add: \[\(.*\)\]/\1/p' "${0%/*}/../../deploy/kubernetes/isoexec.yaml")
granted=${granted,,}
confined=(setpriv --bounding-set "-all,+${granted//, /,+}" --inh-caps -all)
step=$1 cgroup=$2
shift 2

case $step in
run)
    mkdir "$cgroup"
    echo 300M >"$cgroup/memory.max"
    echo 1 >"$cgroup/memory.oom.group"
    echo 200 >"$cgroup/pids.max"
    exec unshare --pid --mount-proc --kill-child "$0" first "$cgroup" "$@"
    ;;
first)
    echo 0 >"$cgroup/cgroup.procs"
    remount='umount /sys/fs/cgroup && mount -t cgroup2 -o ro,nosuid,nodev,noexec cgroup /sys/fs/cgroup && exec "$@"'
    exec unshare --cgroup sh -c "$remount" sh "${confined[@]}" "$@"
    ;;
exec)
    exec nsenter --target "$1" --pid "$0" join "$cgroup" "$@"
    ;;
join)
    # A cgroup that has controllers for its children takes no process.
    echo 0 2>/dev/null >"$cgroup/cgroup.procs" || echo 0 >"/sys/fs/cgroup$(cut -d: -f3 "/proc/$1/cgroup")/cgroup.procs"
    exec nsenter --target "$1" --cgroup --mount "${confined[@]}" "${@:2}"
    ;;
esac
