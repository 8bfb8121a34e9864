#!/bin/bash
set -eux
echo 'if [ -t 1 ]; then echo hello; else echo pipe; fi' >greet
