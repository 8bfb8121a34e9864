#!/bin/bash
set -eux
echo report >/logs/artifacts/report
ln -s /etc/passwd /logs/artifacts/outside
mkdir /build
touch /build/kept.txt /build/dropped.o
