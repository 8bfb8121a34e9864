#!/bin/bash
set -eux
script -qc 'tty >/tmp/terminal' /dev/null
