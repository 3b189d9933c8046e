# docker build -t kvrouterd .                      the router, the node and the gateway
# docker build -t kvrouterd-gpu --target gpu .     the same, for a node with a GPU pool
# docker build -t kvrouterd-vllm --target vllm .   vLLM with the client and its connector
ARG VLLM_IMAGE=vllm/vllm-openai:v0.33.0

FROM mambaorg/micromamba:2 AS build
USER root
WORKDIR /opt/source
# For the native kernel.
RUN command -v cc || { apt-get -qq update && apt-get -qq install -y --no-install-recommends gcc libc6-dev; }
ARG KVROUTERD_CUDA=13
COPY pyproject.toml README.md ./
COPY client client
COPY kvrouterd kvrouterd
COPY deploy/install.sh deploy/
RUN deploy/install.sh /opt/kvrouterd

FROM build AS build-gpu
RUN deploy/install.sh /opt/kvrouterd gpu

FROM debian:bookworm-slim AS base
RUN groupadd --gid 10001 kvrouterd \
 && useradd --uid 10001 --gid 10001 --no-create-home --no-log-init --shell /usr/sbin/nologin kvrouterd \
 && install -d -o 10001 -g 10001 /etc/kvrouterd
ENV PATH=/opt/kvrouterd/bin:$PATH RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=1
USER 10001:10001
EXPOSE 7400 7401 7410 7411 7431 8080
HEALTHCHECK --interval=10s --timeout=10s --start-period=120s CMD kvrouterd health node || kvrouterd health router || kvrouterd health gateway
ENTRYPOINT ["kvrouterd"]
CMD ["node"]

FROM base AS gpu
COPY --from=build-gpu /opt/kvrouterd /opt/kvrouterd
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM $VLLM_IMAGE AS vllm
COPY client /opt/kvrouterd-client
RUN python3 -m pip install --no-cache-dir /opt/kvrouterd-client

FROM base AS kvrouterd
COPY --from=build /opt/kvrouterd /opt/kvrouterd
