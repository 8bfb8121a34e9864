#!/bin/bash
set -eux
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
test -s /logs/artifacts/report -a -e /build/kept.txt
