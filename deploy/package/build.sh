#!/bin/bash
# Packs target/isoexec, as `make build` left it, into dist/.
set -euo pipefail
umask 022

package=$(dirname "$(realpath "$0")")
cd "$package/../.."
executable=target/isoexec
version=$($executable --version | cut -d ' ' -f 2)
architecture=$(dpkg --print-architecture)
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT

# Writes standard input to a path in the .deb.
put() {
    install -D -m "${2:-644}" /dev/stdin "$root/$1"
}

build_deb() {
    local script
    chmod 755 "$root"
    put usr/bin/isoexec 755 <$executable
    put lib/systemd/system/isoexec.service <"$package/isoexec.service"
    $executable man | gzip -9n | put usr/share/man/man1/isoexec.1.gz
    $executable completions bash | put usr/share/bash-completion/completions/isoexec
    $executable completions zsh | put usr/share/zsh/vendor-completions/_isoexec
    $executable completions fish | put usr/share/fish/vendor_completions.d/isoexec.fish
    cat LICENSE dist/THIRD-PARTY-NOTICES | put usr/share/doc/isoexec/copyright
    put usr/share/doc/isoexec/bubblewrap-source.tar.gz <dist/bubblewrap-source.tar.gz

    (cd "$root" && find lib usr -type f -print0 | sort -z | xargs -0 md5sum) | put DEBIAN/md5sums
    sed -e "s/@VERSION@/$version/" -e "s/@ARCHITECTURE@/$architecture/" \
        -e "s/@SIZE@/$(du -sk --apparent-size "$root" | cut -f 1)/" "$package/debian/control" | put DEBIAN/control
    for script in postinst prerm; do put "DEBIAN/$script" 755 <"$package/debian/$script"; done
    dpkg-deb --root-owner-group -Zgzip --build "$root" dist >/dev/null
}

rm -rf dist
install -D $executable "dist/isoexec-$version-$(uname -m)-linux"
cp LICENSE dist/
python3 "$package/notices.py" dist
build_deb
cd dist
files=(*)
sha256sum -- "${files[@]}" | tee SHA256SUMS
