#!/bin/bash
set -eux
echo one >list
