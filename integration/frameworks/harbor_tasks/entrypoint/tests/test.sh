#!/bin/bash
set -eux
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
test "$(cat </dev/tcp/localhost/7000)" = open
test "$(cat arguments)" = "sh -c sleep infinity"
test ! -e cmd-ran
