# From the root of the repository:
#   docker build -f docker/Dockerfile --target full -t rankwatch .
#   docker build -f docker/Dockerfile --target sidecar -t rankwatch-sidecar .

# Any image with a shell, and a `python3` of 3.11 to 3.14 that has venv.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS source
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE docker/install.sh ./
COPY core core
COPY producers producers
COPY streams streams
COPY sinks sinks
COPY cli cli

FROM source AS build-sidecar
RUN sh install.sh sidecar /opt/rankwatch

FROM source AS build-full
RUN sh install.sh full /opt/rankwatch

FROM ${BASE} AS runtime
LABEL org.opencontainers.image.title="rankwatch" org.opencontainers.image.licenses="Apache-2.0"
# A new Docker volume takes its owner from the folder that it covers.
RUN mkdir -p /rankwatch/traces /rankwatch/state && chown -R 65532:65532 /rankwatch
ENV PATH=/opt/rankwatch/bin:/usr/local/bin:/usr/bin:/bin \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONUNBUFFERED=1 \
    XDG_STATE_HOME=/rankwatch/state
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["rankwatch"]
CMD ["--help"]

FROM runtime AS sidecar
COPY --from=build-sidecar /opt/rankwatch /opt/rankwatch

FROM runtime AS full
COPY --from=build-full /opt/rankwatch /opt/rankwatch
