FROM debian-with-mirror:12
WORKDIR /app
