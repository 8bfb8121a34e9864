#!/bin/bash
set -eux
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
test "$(cat </dev/tcp/127.0.0.1/7000)" = up
