# A router, two nodes, a gateway, Prometheus and Grafana: docker compose up --build
name: kvrouterd

x-daemon: &daemon
  image: kvrouterd
  pull_policy: never
  read_only: true
  # UCX needs it.
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # A core dump would hold users' prompts and KV cache.
  ulimits: {core: 0}
  restart: unless-stopped
  depends_on:
    token: {condition: service_completed_successfully}

x-node-settings: &node-settings
  KVROUTERD_TOKEN_FILE: /etc/kvrouterd/token
  KVROUTERD_LISTEN: 0.0.0.0:7410
  KVROUTERD_HTTP: 0.0.0.0:7411
  KVROUTERD_ROUTER: router:7400
  KVROUTERD_HOST_POOL: ${HOST_POOL:-1GiB}

x-pool: &pool
  driver_opts: {type: tmpfs, device: tmpfs, o: "uid=10001,gid=10001,mode=0700"}

services:
  # Builds the image, and makes the fleet's token once.
  token:
    build: .
    image: kvrouterd
    entrypoint: [sh, -c, "[ -s /etc/kvrouterd/token ] || (umask 077; openssl rand -hex 32 >/etc/kvrouterd/token)"]
    healthcheck: {disable: true}
    volumes: ["secrets:/etc/kvrouterd"]

  router:
    <<: *daemon
    command: [router]
    environment:
      KVROUTERD_TOKEN_FILE: /etc/kvrouterd/token
      KVROUTERD_LISTEN: 0.0.0.0:7400
      KVROUTERD_HTTP: 0.0.0.0:7401
    volumes: ["secrets:/etc/kvrouterd:ro"]
    ports: ["127.0.0.1:7400:7400", "127.0.0.1:7401:7401"]

  # An engine's container mounts its node's pool at the same path, and runs as user 10001 or root.
  node-a:
    <<: *daemon
    command: [node]
    environment: {<<: *node-settings, KVROUTERD_ADVERTISE: "node-a:7410", KVROUTERD_ENGINE_URL: "${ENGINE_URL_A:-}"}
    volumes: ["secrets:/etc/kvrouterd:ro", "pool-a:/dev/shm/kvrouterd"]

  node-b:
    <<: *daemon
    command: [node]
    environment: {<<: *node-settings, KVROUTERD_ADVERTISE: "node-b:7410", KVROUTERD_ENGINE_URL: "${ENGINE_URL_B:-}"}
    volumes: ["secrets:/etc/kvrouterd:ro", "pool-b:/dev/shm/kvrouterd"]

  gateway:
    <<: *daemon
    command: [gateway]
    environment:
      KVROUTERD_TOKEN_FILE: /etc/kvrouterd/token
      KVROUTERD_LISTEN: 0.0.0.0:8080
      KVROUTERD_HTTP: 0.0.0.0:7431
      KVROUTERD_ROUTER: router:7400
    volumes: ["secrets:/etc/kvrouterd:ro"]
    ports: ["127.0.0.1:7430:8080"]
    # Longer than --drain-timeout.
    stop_grace_period: 75s

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/helm/kvrouterd/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvrouterd.json
    volumes:
      - ./deploy/compose/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./deploy/compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/kvrouterd.yaml:ro
      - ./deploy/helm/kvrouterd/monitoring/dashboard.json:/etc/grafana/dashboards/kvrouterd.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  secrets:
  pool-a: *pool
  pool-b: *pool
