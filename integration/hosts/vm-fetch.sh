#!/bin/bash
# Unpacks Debian 12's kernel, BusyBox and QEMU into a directory. Installs nothing: QEMU's packages
# would displace others.
# Usage: vm-fetch.sh DIRECTORY
set -euo pipefail

readonly MODULES=(virtio_pci virtio_blk virtio_console 9pnet_virtio 9p crc32c_generic ext4 overlay loop)

destination=$1
work=$(mktemp -d "$destination.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p debs/partial kernel unpacked/{qemu,initramfs/bin,initramfs/modules}

download() {
    local apt=(apt-get -qq -o APT::Sandbox::User="$(id -un)") image
    # The cloud flavour has no 9p.
    image=$(apt-cache depends linux-image-amd64 | grep -om1 'linux-image-6\.1\.[^ ]*-amd64') &&
        "${apt[@]}" download "$image" busybox-static &&
        # With an empty status file apt fetches every library, whatever this machine has installed.
        "${apt[@]}" install --yes --download-only --no-install-recommends -o Dir::State::status=/dev/null \
            -o Dir::Cache="$work/debs" -o Dir::Cache::archives="$work/debs" -o Debug::NoLocking=true qemu-system-x86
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

if ! download; then
    apt-get -qq update || true
    download
fi
for deb in debs/*.deb; do dpkg-deb --extract "$deb" unpacked/qemu; done
for deb in *.deb; do dpkg-deb --extract "$deb" kernel; done
cp kernel/boot/vmlinuz-* unpacked/vmlinuz
cp kernel/bin/busybox unpacked/initramfs/bin/
for module in "${MODULES[@]}"; do add_module "$module"; done
mv -T unpacked "$destination"
