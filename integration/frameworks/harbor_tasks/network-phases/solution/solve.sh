#!/bin/bash
set -eux
(: <>"/dev/tcp/$FAR/80") 2>/tmp/error || true
