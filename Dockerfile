# One image with the gateway, loadgen and the emulator:  docker build -t tidegate:0.1.0 .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p tidegate -p loadgen -p tidegate-emulator

# The chart's preStop hooks need `sleep`, and https:// issuers and collectors the system's CAs.
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /var/lib/tidegate tidegate
COPY --from=build /source/target/release/tidegate /source/target/release/loadgen \
    /source/target/release/tidegate-emulator /usr/local/bin/
COPY LICENSE /usr/share/doc/tidegate/
USER 10001:10001
WORKDIR /var/lib/tidegate
EXPOSE 8000 8001 8002
CMD ["tidegate", "--help"]
