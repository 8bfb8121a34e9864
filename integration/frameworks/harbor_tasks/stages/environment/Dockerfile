FROM debian:12 AS generator
ARG LAST=100
RUN seq "$LAST" >/numbers && touch /only-in-generator

FROM debian:12
COPY --from=generator /numbers /data/
WORKDIR /data
