#!/bin/bash
# Unpacks Debian 12's kernel and BusyBox, and Debian 13's QEMU, into a directory. Installs nothing:
# QEMU's packages would displace others.
# Usage: vm-fetch.sh DIRECTORY
set -euo pipefail

readonly MODULES=(virtio_pci virtio_blk virtio_console 9pnet_virtio 9p crc32c_generic ext4 overlay loop
    veth nf_tables nfnetlink_queue nft_compat xt_NFQUEUE nft_chain_nat nft_redir)

destination=$1
work=$(mktemp -d "$destination.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p {debs,lists}/partial kernel unpacked/{qemu,initramfs/bin,initramfs/modules}

apt=(apt-get -qq -o APT::Sandbox::User="$(id -un)")

download_kernel() {
    local image
    # The cloud flavour has no 9p.
    image=$(apt-cache depends linux-image-amd64 | grep -om1 'linux-image-6\.1\.[^ ]*-amd64') &&
        "${apt[@]}" download "$image" busybox-static
}

# Debian 12's QEMU now and then freezes when the kernel patches its own code while a second CPU runs it, as the
# first use of a cgroup controller makes it do.
download_qemu() {
    echo 'deb http://deb.debian.org/debian trixie main' >sources.list
    # With an empty status file apt fetches every library, whatever this machine has installed.
    local apart=(-o Dir::Etc::sourcelist="$work/sources.list" -o Dir::Etc::sourceparts=- -o Dir::State::lists="$work/lists"
        -o Dir::State::status=/dev/null -o Dir::Cache="$work/debs" -o Dir::Cache::archives="$work/debs" -o Debug::NoLocking=true)
    "${apt[@]}" "${apart[@]}" update
    "${apt[@]}" "${apart[@]}" install --yes --download-only --no-install-recommends qemu-system-x86
}

# Adds a module to the load order, after those that it needs.
add_module() {
    local file dependency
    file=$(find kernel -name "${1//[-_]/[-_]}.ko")
    if [[ -e unpacked/initramfs/modules/${file##*/} ]]; then return; fi
    for dependency in $(grep -zoP '^depends=\K.*' "$file" | tr ',\0' '  '); do add_module "$dependency"; done
    cp "$file" unpacked/initramfs/modules/
    echo "${file##*/}" >>unpacked/initramfs/modules/order
}

if ! download_kernel; then
    apt-get -qq update || true
    download_kernel
fi
download_qemu
for deb in debs/*.deb; do dpkg-deb --extract "$deb" unpacked/qemu; done
for deb in *.deb; do dpkg-deb --extract "$deb" kernel; done
cp kernel/boot/vmlinuz-* unpacked/vmlinuz
cp kernel/bin/busybox unpacked/initramfs/bin/
for module in "${MODULES[@]}"; do add_module "$module"; done
rm -rf "$destination"
touch unpacked
mv -T unpacked "$destination"
