#!/bin/bash
set -eux
env >/tmp/seen
