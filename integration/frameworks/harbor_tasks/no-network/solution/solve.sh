#!/bin/bash
set -eux
if (: <>"/dev/tcp/$NEAR/80"); then echo open; else echo closed; fi >>/tmp/reached
