# lakerun with PostgreSQL and MinIO, for trying it out. The passwords are public and the server has no authentication,
# so every port is published on loopback only.
name: lakerun

services:
  lakerun:
    build: ..
    environment:
      LAKERUN_ALLOW_UNAUTHENTICATED: "true"
      LAKERUN_LEDGER: postgres://lakerun:lakerun-example@postgres:5432/lakerun
      LAKERUN_WAREHOUSE: s3://lake/warehouse
      LAKERUN_MEMORY: 1GiB
      AWS_ENDPOINT_URL: http://minio:9000
      AWS_ALLOW_HTTP: "true"
      AWS_REGION: us-east-1
      AWS_ACCESS_KEY_ID: lakerun
      AWS_SECRET_ACCESS_KEY: lakerun-example
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:9090:9090
    volumes:
      - spill:/var/lib/lakerun
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 1792m
    stop_grace_period: 35s
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
      minio: {condition: service_healthy}

  postgres:
    image: docker.io/library/postgres:18
    environment:
      POSTGRES_USER: lakerun
      POSTGRES_PASSWORD: lakerun-example
      POSTGRES_DB: lakerun
    volumes:
      - ledger:/var/lib/postgresql
    healthcheck:
      # Over TCP, since the server that first creates the database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, lakerun]
      interval: 2s
      retries: 30
    restart: unless-stopped

  minio:
    image: ${MINIO_IMAGE:-quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z}
    # A folder at the top of the drive is a bucket.
    entrypoint: [sh, -c, "mkdir -p /data/lake && exec minio server --address 0.0.0.0:9000 /data"]
    environment:
      MINIO_ROOT_USER: lakerun
      MINIO_ROOT_PASSWORD: lakerun-example
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports:
      - 127.0.0.1:9000:9000
    volumes:
      - lake:/data
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9000/minio/health/cluster"]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  spill:
  ledger:
  lake:
