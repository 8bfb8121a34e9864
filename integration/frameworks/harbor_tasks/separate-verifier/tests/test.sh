#!/bin/bash
set -eux
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
test "$(/app/answer) $(/app/out/link)" = "42 42"
test -L /app/out/link -a ! -e /app/private
