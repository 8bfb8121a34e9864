#!/bin/bash
set -eux
cp /run/first /run/second /root
