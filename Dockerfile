# The two bases must have the same C library.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-slim-bookworm
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian12:nonroot

FROM ${BUILD_IMAGE} AS build
# The Kafka client builds librdkafka with make, and OpenSSL with perl.
RUN apt-get update && apt-get install --yes --no-install-recommends make perl
WORKDIR /src
COPY . .
ENV CARGO_PROFILE_RELEASE_STRIP=symbols
# The mounts keep downloaded and compiled dependencies between builds. Cargo goes by modification times, so without
# the touch it could take another checkout's build of our own crates for this one's.
RUN --mount=type=cache,id=lakerun-registry,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,id=lakerun-target,target=/cache/target,sharing=locked \
    find . -type f -exec touch {} + \
    && cargo build --locked --release --package lakerun --features kafka-static --target-dir /cache/target \
    && mkdir -p /out/home/lakerun \
    && cp /cache/target/release/lakerun /out/lakerun

FROM ${RUNTIME_IMAGE}
LABEL org.opencontainers.image.title="lakerun" \
      org.opencontainers.image.description="A write service for Apache Iceberg and Delta Lake tables" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY LICENSE /usr/share/doc/lakerun/LICENSE
COPY --from=build --chown=65532:65532 /out/home /var/lib/
COPY --from=build /out/lakerun /usr/local/bin/lakerun
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
WORKDIR /var/lib/lakerun
EXPOSE 50051 9090
ENTRYPOINT ["/usr/local/bin/lakerun"]
CMD ["serve", "--listen=0.0.0.0:50051", "--http-listen=0.0.0.0:9090"]
