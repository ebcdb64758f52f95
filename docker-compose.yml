# Strop for a team, on one machine. docs/how-to/deploy.md says how to start it, and what has not been tried.
name: strop

x-service: &service
  restart: unless-stopped
  logging:
    driver: local

x-strop: &strop
  <<: *service
  build: .
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s  # longer than --grace
  env_file:
    - {path: strop.env, required: false}
  depends_on:
    postgres: {condition: service_healthy}
    temporal-namespace: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, curl, --fail, --silent, --show-error, --noproxy, "*", "http://127.0.0.1:8720/readyz"]
    interval: 10s
    timeout: 6s
    start_period: 60s

x-servers: &servers
  STROP_DATABASE_URL: postgresql://strop_service:${POSTGRES_STROP_PASSWORD:?make one with `openssl rand -hex 32`}@postgres:5432/strop
  TEMPORAL_ADDRESS: temporal:7233
  TEMPORAL_NAMESPACE: strop

services:
  api:
    <<: *strop
    # The port is published on loopback alone, so whatever comes from Docker's networks is your proxy.
    command: [server, --host=0.0.0.0, --port=8720, "--trust-proxy=10.0.0.0/8,172.16.0.0/12,192.168.0.0/16"]
    environment:
      <<: *servers
      STROP_OPERATOR_TOKEN: ${STROP_OPERATOR_TOKEN:?make one with `openssl rand -hex 32`}
      STROP_TEMPORAL_UI: http://127.0.0.1:8233
    ports: ["127.0.0.1:8720:8720"]
    networks: [default, proxy]

  worker:
    <<: *strop
    command: [worker, --only=workflows, --port=8720]
    environment: *servers

  trials:
    <<: *strop
    command: [worker, --only=trials, "--slots=${TRIAL_SLOTS:-16}", --port=8720]
    environment: *servers
    env_file:
      - {path: strop.env, required: false}
      - {path: trials.env, required: false}  # keys, webhooks and indexes, which no other service needs
    # Bubblewrap makes a user namespace, and mounts in it. It needs no capability, but Docker's defaults forbid both.
    security_opt:
      - no-new-privileges:true
      - seccomp=deploy/seccomp.json
      - apparmor=unconfined
      - systempaths=unconfined
    volumes: ["environments:/var/cache/strop/environments"]

  postgres:
    <<: *service
    image: postgres:18.4
    command: [postgres, -c, max_connections=300]
    shm_size: 256mb
    stop_grace_period: 60s  # for its last checkpoint
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?make one with `openssl rand -hex 32`}
      POSTGRES_STROP_PASSWORD: ${POSTGRES_STROP_PASSWORD:?make one with `openssl rand -hex 32`}
      POSTGRES_TEMPORAL_PASSWORD: ${POSTGRES_TEMPORAL_PASSWORD:?make one with `openssl rand -hex 32`}
    volumes:
      - postgres:/var/lib/postgresql
      - ./deploy/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      # Over TCP, since the server that runs databases.sql listens on a socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 5s
      start_period: 60s

  temporal-schema:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [sh, /deploy/temporal-schema.sh]
    environment:
      SQL_PASSWORD: ${POSTGRES_TEMPORAL_PASSWORD:?make one with `openssl rand -hex 32`}
    volumes: ["./deploy:/deploy:ro"]
    depends_on:
      postgres: {condition: service_healthy}

  # Whoever reaches it is an administrator of Strop, so it has no published port.
  temporal:
    <<: *service
    image: temporalio/server:1.31.0
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${POSTGRES_TEMPORAL_PASSWORD:?make one with `openssl rand -hex 32`}
      BIND_ON_IP: 0.0.0.0
      NUM_HISTORY_SHARDS: "64"  # fixed for good at the first start
      DYNAMIC_CONFIG_FILE_PATH: /deploy/temporal.yaml
    volumes: ["./deploy:/deploy:ro"]
    depends_on:
      temporal-schema: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
      interval: 5s
      start_period: 60s

  temporal-namespace:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [sh, /deploy/temporal-namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_NAMESPACE: strop
    volumes: ["./deploy:/deploy:ro"]
    depends_on:
      temporal: {condition: service_healthy}

  # It asks for no sign-in, so it is on loopback and can only read.
  temporal-ui:
    <<: *service
    image: temporalio/ui:2.49.1
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_DEFAULT_NAMESPACE: strop
      TEMPORAL_DISABLE_WRITE_ACTIONS: "true"
    ports: ["127.0.0.1:8233:8080"]
    depends_on:
      temporal: {condition: service_healthy}
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "8080"]
      interval: 10s

networks:
  proxy:  # for a proxy in a container, which there reaches the API and not Temporal

volumes:
  postgres:
  environments:
