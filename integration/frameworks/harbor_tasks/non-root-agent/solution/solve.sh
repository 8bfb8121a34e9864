#!/bin/bash
set -eux
test ! -r /etc/secret
test ! -w /solution/solve.sh
id -Gn >~/me
