#!/bin/bash
# Makes the root that the benchmark's tasks run on, as a tar. Usage, as root: task.sh FILE PIP PROJECT
#
# It is a Debian 12 with git, pip and pytest. /wheels has a library to install. /project is a git repository with the
# source in the archive PROJECT, and with a copy of Python's own library to give it the size of a real one.
set -euo pipefail

readonly LIBRARY=rich==13.9.4

destination=$1 pip=$2 project=$3
work=$(mktemp -d "$destination.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"
root=$work/root

mmdebstrap --quiet --variant=apt --include=git,python3-pip,python3-pytest bookworm "$work/base.tar"
mkdir -p "$root/project"
tar -xf "$work/base.tar" -C "$root"
"$pip" download --quiet --only-binary :all: --python-version 3.11 --dest "$root/wheels" "$LIBRARY"
tar -xf "$project" -C "$root/project" --strip-components=1 --no-same-owner
env -i PATH=/usr/sbin:/usr/bin chroot "$root" sh -ec '
    cd /project
    cp -r /usr/lib/python3.11 vendor
    echo __pycache__ >.gitignore
    git init -q -b main
    git add .
    git -c user.name=bench -c user.email=bench@example.invalid commit -qm Start'
tar -cf "$work/task.tar" -C "$root" .
mv "$work/task.tar" "$destination"
