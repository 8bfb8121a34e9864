#!/bin/bash
set -eux
sort input/words >sorted
