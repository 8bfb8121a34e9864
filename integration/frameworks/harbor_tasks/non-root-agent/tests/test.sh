#!/bin/bash
set -eux
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
test "$(id -u)" = 0
test "$(cat /home/worker/me)" = "worker staff"
test "$(stat -c %U /home/worker/me)" = worker
