#!/bin/bash
set -eux
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
test "$(sh greet)" = pipe
apt-get update
apt-get install -y tmux
tmux new-session -d 'sh greet; tmux wait-for -S printed; sleep infinity'
tmux wait-for printed
until tmux capture-pane -p | grep -x hello; do sleep 0.05; done
