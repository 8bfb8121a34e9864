FROM debian:12
COPY test.sh /tests/
