# CPU:    docker build -t opmill:cpu .
# NVIDIA: docker build -t opmill:cuda --build-arg BACKEND=cuda .

FROM debian:trixie-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /cache opmill \
    && install -d -o opmill -g opmill -m 0700 /cache /models
ENV PATH=/opt/opmill/bin:$PATH \
    XDG_CACHE_HOME=/opt/opmill/cache

FROM base AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o opmill /opt/opmill /src
USER 10001
RUN python3 -m venv /tmp/uv \
    && /tmp/uv/bin/pip install --no-cache-dir "uv>=0.14,<0.15"
WORKDIR /src
COPY --chown=10001 pyproject.toml README.md deploy/cuda-excludes.txt ./
COPY --chown=10001 ops ops
COPY --chown=10001 service service
ARG BACKEND=cpu
RUN case "$BACKEND" in \
        cpu) set -- . ;; \
        cuda) set -- --excludes cuda-excludes.txt ".[cuda]" ;; \
        *) echo "BACKEND must be cpu or cuda." >&2 && exit 1 ;; \
    esac \
    && /tmp/uv/bin/uv venv --no-cache --python /usr/bin/python3 /opt/opmill \
    && /tmp/uv/bin/uv pip install --no-cache --compile-bytecode --python /opt/opmill "$@"
# Build the link to OpenBLAS now, so that the image needs no compiler.
RUN python -c "from opmill_ops import blas; assert blas.load() == 'openblas'" \
    && chmod -R a+rX /opt/opmill

FROM base
# Owned by root: the service can't change its own code.
COPY --from=build --chown=0:0 /opt/opmill /opt/opmill
ENV HOME=/cache \
    OPMILL_HOST=0.0.0.0 \
    OPMILL_PORT=8000 \
    OPMILL_MODELS_DIR=/models \
    OPMILL_CACHE_DIR=/cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
VOLUME ["/models", "/cache"]
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD curl -fsSk --noproxy "*" "http${OPMILL_TLS_CERT:+s}://127.0.0.1:$OPMILL_PORT/health/ready"
ENTRYPOINT ["opmill"]
CMD ["serve"]
