#!/bin/busybox sh
# The test VM's first process: lays a throw-away overlay over the host's root, runs /job there,
# reports its exit code and powers off.
set -e
[ $$ = 1 ]
/bin/busybox --install -s /bin
export PATH=/bin

mkdir -p /dev /host /disk /root
mount -t devtmpfs devtmpfs /dev
while read -r module; do insmod "/modules/$module"; done </modules/order
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t ext4 -o noinit_itable /dev/vda /disk
mkdir /disk/upper /disk/work
mkdir -m 1777 /disk/scratch
mount -t overlay -o lowerdir=/host,upperdir=/disk/upper,workdir=/disk/work overlay /root

mkdir -p /root/scratch /dev/pts /dev/shm
mount --bind /disk/scratch /root/scratch
mount -t devpts -o gid=5,mode=620 devpts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s /proc/self/fd/0 /dev/stdin
ln -s /proc/self/fd/1 /dev/stdout
ln -s /proc/self/fd/2 /dev/stderr
mount --move /dev /root/dev
mount -t proc proc /root/proc
mount -t sysfs sysfs /root/sys
mount -t tmpfs -o mode=755 tmpfs /root/run
mount -t cgroup2 -o nsdelegate cgroup2 /root/sys/fs/cgroup
echo '+cpu +memory +pids' >/root/sys/fs/cgroup/cgroup.subtree_control
ip link set lo up

cp /bin/busybox /job /root/run/
# The command writes to a pipe, since a port opens only once and /dev/stdout must reopen.
# Whatever it leaves running ends with the machine.
exec switch_root /root /run/busybox sh -c '
    mkfifo /run/output
    cat /run/output >"$(echo /dev/vport*p1)" &
    /bin/bash /run/job </dev/null >/run/output 2>&1
    echo $? >"$(echo /dev/vport*p2)"
    for _ in $(seq 50); do kill -0 $! || break; sleep 0.1; done
    poweroff -nf'
