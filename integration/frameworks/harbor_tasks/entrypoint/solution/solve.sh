#!/bin/bash
set -eux
test "$(cat </dev/tcp/localhost/7000)" = closed
echo open >page
