#!/bin/bash
set -eux
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
test "$(cat /tmp/answered)" = "$NEAR"
