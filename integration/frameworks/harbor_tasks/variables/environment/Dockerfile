FROM debian:12
ENV FROM_IMAGE=kept FROM_TASK=lost PATH=/opt/bin:$PATH
