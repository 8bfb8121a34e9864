FROM debian:12
# Each check fails once, and leaves what the agent needs.
HEALTHCHECK --interval=10s CMD test -e /run/first || { touch /run/first; false; }
