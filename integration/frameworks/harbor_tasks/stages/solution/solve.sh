#!/bin/bash
set -eux
echo $(($(paste -sd+ numbers))) >sum
