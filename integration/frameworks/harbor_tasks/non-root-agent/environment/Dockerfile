FROM debian:12
RUN useradd -m -G staff worker && install -m 600 /dev/null /etc/secret
USER nobody
