FROM debian-with-mirror:12
RUN useradd -m typist
