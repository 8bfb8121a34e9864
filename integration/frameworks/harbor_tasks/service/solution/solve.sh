#!/bin/bash
set -eux
read -r < <(perl /solution/serve.pl)
