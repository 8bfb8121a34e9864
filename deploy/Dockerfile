# From the repository's root:
#   docker build -f deploy/Dockerfile -t isoexec:0.1.0 .
#   docker build -f deploy/Dockerfile -t isoexec-ray:0.1.0 --target ray .

FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN make build

# Ray with the Python client and the example. Its Pods get the executable from the image below.
FROM rayproject/ray:2.61.0-py311 AS ray
COPY --chown=ray clients/python /opt/isoexec-client
COPY deploy/ray /opt/isoexec-ray
RUN pip install --no-cache-dir /opt/isoexec-client

# BusyBox gives an init container its `cp`, and sessions a shell if the image is run as it is.
FROM busybox:1.37
COPY --from=build /source/target/isoexec /usr/local/bin/isoexec
COPY LICENSE /usr/share/doc/isoexec/LICENSE
# An overlay's upper directory cannot be on the container's root, which is an overlay itself.
VOLUME /var/lib/execd
EXPOSE 44772
ENTRYPOINT ["isoexec"]
CMD ["serve", "--port=44772"]
