#!/bin/bash
set -eux
mkfifo /run/worker
while :; do echo working >/run/worker; done
