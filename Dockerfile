# Targets: operator (also the gateway; no torch), server-cpu and server-cuda. `make images` builds them.
#
# Debian's packages are not pinned, so that a rebuild takes their security fixes. Python's are.
# hadolint global ignore=DL3008

ARG BASE=docker.io/library/debian:bookworm-slim

# hadolint ignore=DL3006
FROM ${BASE} AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --create-home --home-dir /var/cache/lorakeet lorakeet
# USER is for platforms that run a pod under a number which /etc/passwd lacks.
ENV PATH=/opt/lorakeet/bin:$PATH HOME=/var/cache/lorakeet USER=lorakeet \
    LORAKEET_HOST=0.0.0.0 PYTHONUNBUFFERED=1

FROM base AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/lorakeet
WORKDIR /src
COPY constraints.txt pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > server.txt

# The package is a layer of its own, so a change to the code moves no dependency to a registry or a node.
FROM build AS package
COPY . .
RUN pip install --no-deps --prefix /package .

FROM build AS operator-dependencies
COPY operator/requirements.txt operator.txt
RUN pip install --constraint constraints.txt --requirement operator.txt

FROM build AS cpu-dependencies
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
# hadolint ignore=DL3013
RUN pip install --constraint constraints.txt --no-deps --index-url "$TORCH_CPU_INDEX" torch \
    && sed -i /^triton/d server.txt \
    && pip install --constraint constraints.txt --requirement server.txt

FROM build AS cuda-dependencies
RUN pip install --constraint constraints.txt --requirement server.txt

FROM base AS operator
COPY --from=operator-dependencies /opt/lorakeet /opt/lorakeet
COPY --from=package /package /opt/lorakeet
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["lorakeet-operator"]
CMD ["run"]

FROM base AS server-cpu
COPY --from=cpu-dependencies /opt/lorakeet /opt/lorakeet
COPY --from=package /package /opt/lorakeet
USER 65532:65532
VOLUME ["/tmp", "/var/cache/lorakeet"]
EXPOSE 8000
ENTRYPOINT ["lorakeet"]

# torch's wheels bring the CUDA libraries, and the node brings the driver.
FROM base AS server-cuda
# Triton compiles its launchers at run time, into ~/.triton.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cuda-dependencies /opt/lorakeet /opt/lorakeet
COPY --from=package /package /opt/lorakeet
# GKE mounts the driver here and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
VOLUME ["/tmp", "/var/cache/lorakeet"]
EXPOSE 8000
ENTRYPOINT ["lorakeet"]
