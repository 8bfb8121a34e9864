#!/bin/bash
set -eux
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
test "$(whoami) $HOME $(stat -c %U note)" = "app /home/app app"
test "$(stat -c %U /tests/test.sh)" = root
