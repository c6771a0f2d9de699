# BASE is any image of Debian 12 or later that has python3.15 on PATH.
ARG BASE=docker.io/library/python:3.15-slim

FROM ${BASE} AS build
COPY pyproject.toml README.md LICENSE /source/
COPY protos /source/protos
COPY packaging /source/packaging
COPY cri_shim /source/cri_shim
RUN python3.15 -m venv /tmp/pip && python3.15 -m venv --without-pip /opt/cri-shim \
 && /tmp/pip/bin/pip --python /opt/cri-shim/bin/python install --no-cache-dir /source

FROM ${BASE}
LABEL org.opencontainers.image.title="cri-shim" \
      org.opencontainers.image.description="A Kubernetes container runtime that drives runc or crun" \
      org.opencontainers.image.licenses="Apache-2.0"
RUN apt-get update && apt-get install -y --no-install-recommends \
      apparmor busybox ca-certificates catatonit containernetworking-plugins crun iptables \
      nftables runc \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
COPY --from=build /opt/cri-shim /opt/cri-shim
ENV PATH=/opt/cri-shim/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
COPY packaging/entrypoint /usr/local/bin/entrypoint
# Overlayfs cannot stack on the container's own overlay.
VOLUME /var/lib/cri-shim
ENTRYPOINT ["entrypoint"]
CMD ["serve", "--network", "bridge"]
