#!/bin/bash
set -eux
for host in "$NEAR" "$FAR"; do
    if (: <>"/dev/tcp/$host/80"); then echo "$host"; fi
done >/tmp/answered
