#!/bin/bash
set -eux
echo two >more
