# One machine: nginx, two replicas, PostgreSQL and an S3 store. docs/reference/deployment.md says how to start it.
name: shrinkship

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-shrinkship: &shrinkship
  <<: *confined
  build: {context: .., dockerfile: deploy/Dockerfile}
  networks: [private]
  environment:
    SHRINKSHIP_DATABASE: postgresql://shrinkship:${POSTGRES_PASSWORD:?run make-secrets.sh}@postgres:5432/shrinkship
    SHRINKSHIP_BLOBS: s3://shrinkship
    SHRINKSHIP_ADMIN_TOKEN: ${ADMIN_TOKEN:?run make-secrets.sh}
    SHRINKSHIP_WORKERS: ${WORKERS:-1}
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?run make-secrets.sh}
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run make-secrets.sh}
    AWS_DEFAULT_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"

services:
  postgres:
    image: postgres:17-bookworm
    environment:
      POSTGRES_USER: shrinkship
      POSTGRES_DB: shrinkship
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make-secrets.sh}
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [private]
    shm_size: 256m
    healthcheck:
      # Over TCP, since the image's first start runs a passing server on the socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=shrinkship]
      interval: 5s
      retries: 24
    restart: unless-stopped

  s3:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 gateway checks keys, so the other parts listen on the container's loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=1000
    environment:
      AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?run make-secrets.sh}
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run make-secrets.sh}
    volumes: ["blobs:/data"]
    networks: [private]
    stop_grace_period: 30s
    restart: unless-stopped

  bucket:
    <<: *shrinkship
    # The retries wait for the store to start.
    entrypoint:
      - python
      - -c
      - |
        import boto3, botocore.config
        s3 = boto3.client("s3", config=botocore.config.Config(retries={"mode": "standard", "max_attempts": 12}))
        if "shrinkship" not in [each["Name"] for each in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="shrinkship")
    depends_on: [s3]

  migrate:
    <<: *shrinkship
    command: [migrate]
    depends_on:
      postgres: {condition: service_healthy}

  server:
    <<: *shrinkship
    deploy: {replicas: 2}
    volumes: [/tmp]  # on disk, since a publish fetches variants here to build their patches
    depends_on:
      bucket: {condition: service_completed_successfully}
      migrate: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8470/ready')"]
      interval: 10s
      start_period: 60s
    stop_grace_period: 60s
    restart: unless-stopped

  nginx:
    <<: *confined
    image: nginxinc/nginx-unprivileged:1.28-alpine
    entrypoint: [nginx, -e, stderr, -g, "daemon off;"]
    ports: ["${HTTPS_PORT:-443}:8443"]
    volumes:
      - ./nginx.conf:/etc/nginx/nginx.conf:ro
      - ./tls:/etc/shrinkship/tls:ro
      - files:/var/cache/nginx
    tmpfs: ["/run/nginx:size=384m,mode=1777"]
    networks: [default, private]
    depends_on:
      server: {condition: service_healthy, restart: true}  # nginx looks the replicas up when it starts
    stop_grace_period: 60s
    restart: unless-stopped

networks:
  private: {internal: true}

volumes:
  database:
  blobs:
  files:
