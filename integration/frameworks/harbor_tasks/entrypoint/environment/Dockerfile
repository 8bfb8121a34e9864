FROM debian:12
COPY --chmod=755 start.sh serve.pl /usr/local/bin/
WORKDIR /srv
ENTRYPOINT ["start.sh"]
CMD ["touch", "/srv/cmd-ran"]
