#!/bin/bash
set -eux
test ! -e /tests/test.sh
cat more >>list
