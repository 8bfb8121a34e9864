#!/bin/bash
set -eux
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
grep refused /tmp/error
: <>"/dev/tcp/$FAR/80"
