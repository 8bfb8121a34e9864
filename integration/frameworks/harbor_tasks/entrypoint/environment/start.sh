#!/bin/bash
set -eux
echo "$FIRST_PAGE" >page
echo "$*" >arguments
serve.pl page &
exec "$@"
