#!/bin/bash
set -eux
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
grep ^/dev/pts/ /tmp/terminal
test "$(stat -c %U /tmp/terminal)" = typist
