#!/bin/bash
# Gathers what the test of a real task needs, so that the test itself needs no network.
# Usage, as root: debian.sh DIRECTORY PIP
#
# DIRECTORY gets `root.tar`, a bare Debian 12; `packages`, an apt repository with what the test installs there; and
# `project.tar.gz`, the source of a Python library with its tests.
set -euo pipefail

readonly PACKAGES='nginx-light postgresql python3-pytest sudo curl tmux'
readonly PROJECT=toolz==1.0.0

destination=$1 pip=$2
work=$(mktemp -d "$destination.XXXXXX")
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
mkdir -p "$work/packages/partial"

download="APT_CONFIG=\$MMDEBSTRAP_APT_CONFIG apt-get install -qq --download-only --no-install-recommends \
    -o APT::Sandbox::User=root -o Dir::Cache::archives=\"\$PACKAGES_DIR\" $PACKAGES"
PACKAGES_DIR=$(realpath "$work/packages") mmdebstrap --quiet --variant=apt --customize-hook="$download" bookworm "$work/root.tar"
(cd "$work/packages" && rm -rf partial lock && dpkg-scanpackages . >Packages 2>/dev/null)

"$pip" download --quiet --no-deps --no-binary "${PROJECT%==*}" --dest "$work" "$PROJECT"
mv "$work/${PROJECT/==/-}.tar.gz" "$work/project.tar.gz"

rm -rf "$destination"
mv -T "$work" "$destination"
