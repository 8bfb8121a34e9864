#!/bin/bash
set -eux
touch note
