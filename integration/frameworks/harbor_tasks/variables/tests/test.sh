#!/bin/bash
set -eux
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
for line in FROM_IMAGE=kept 'FROM_TASK=two words' 'FROM_HOST=198.18.*' WITH_DEFAULT=fallback FOR_SOLUTION=yes 'PATH=/opt/bin:.*'; do
    grep -x "$line" /tmp/seen
done
test "$FROM_TASK ${FOR_SOLUTION-unset} ${EXECD_ACCESS_TOKEN-unset}" = "overridden unset unset"
