#!/bin/bash
set -eux
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
test "$PWD" = /work/here
test "$(xargs <sorted)" = "apple pear"
