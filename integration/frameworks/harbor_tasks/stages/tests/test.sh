#!/bin/bash
set -eux
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
test "$(cat sum)" = 5050
test ! -e /only-in-generator
