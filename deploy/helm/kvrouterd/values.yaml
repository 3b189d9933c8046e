# The Dockerfile's default target, or with a GPU pool its `gpu` target.
image: kvrouterd:latest
imagePullSecrets: []
# For every container. If empty, Kubernetes chooses by the image's tag.
imagePullPolicy: ""
# Listen on [::] in place of 0.0.0.0.
ipv6: false

auth:
  token:
    enabled: true
    # A secret with the key `token`. If empty, the chart makes one, and keeps it across upgrades.
    existingSecret: ""
  # A secret with ca.crt, tls.crt and tls.key, for the DNS name `kvrouterd`. Turns mutual TLS on.
  tlsSecret: ""

router:
  replicas: 2
  # A new router is ready once every node can have found it: their 5 s, plus the time that DNS caches.
  readyDelaySeconds: 35
  # Any router setting, as in `node-expiry: 5s`.
  settings: {}
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  # In a pod's and a container's form, as for a Redis password.
  extraVolumes: []
  extraVolumeMounts: []

# The OpenAI front. With a DaemonSet, it is left out unless engine.hostPort or an `engine-url` setting names the engines.
gateway:
  enabled: true
  replicas: 2
  # How long requests in flight may go on in a rollout.
  drainSeconds: 60
  # Also serve as an Endpoint Picker, on port 9002.
  picker: false
  # A secret with the key `key`, if the engines have an API key.
  engineKeySecret: ""
  # Any gateway setting, as in `tokenizer: org/name`.
  settings: {}
  # In a container's form, as for HF_TOKEN.
  env: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  # In a pod's and a container's form, as for a tokenizer.
  extraVolumes: []
  extraVolumeMounts: []

node:
  # sidecar: a node in each engine's pod. daemonset: a node on each machine, which outlives those pods.
  mode: sidecar
  # In Mi or Gi. The node's memory request and limit are this, a 32nd more for bookkeeping, and `overhead`.
  hostPool: 8Gi
  overhead: 1Gi
  cpu: "1"
  # Any node setting, as in `log-level: debug`. Without RDMA, `transport: tcp` is faster.
  settings: {}
  # Other variables, as in `UCX_NET_DEVICES: mlx5_0:1`.
  env: {}
  # The DaemonSet's folder on each machine. It must be on tmpfs.
  hostPath: /dev/shm/kvrouterd
  # These place the nodes and the engines.
  nodeSelector: {}
  tolerations: []
  # In a pod's and a container's form, as for a disk pool.
  extraVolumes: []
  extraVolumeMounts: []

# A vLLM deployment. Turn it off to bring your own engines to a DaemonSet.
engine:
  enabled: true
  # The Dockerfile's `vllm` target.
  image: kvrouterd-vllm:latest
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  replicas: 2
  # How long requests in flight may go on in a rollout.
  drainSeconds: 60
  # Have vLLM tell its node what is in its own cache. With a DaemonSet, that needs hostPort and one data-parallel rank.
  events: true
  # With a DaemonSet: each machine has one engine, at this port of the machine, and its node names it to the gateway.
  hostPort: 0
  # For `vllm serve`.
  args: []
  # The connector's options, as in `tenant: team-a`.
  connector: {}
  # In a container's form.
  env: []
  resources: {}
  # In a pod's and a container's form, as for weights.
  extraVolumes: []
  extraVolumeMounts: []

gpu:
  # GPUs of each engine.
  count: 1
  resource: nvidia.com/gpu
  runtimeClassName: ""
  # A GPU pool for the node, as in `cuda:0=8GiB`. The node must then see the engine's GPU without
  # claiming it, so it is given every GPU of the machine, which the NVIDIA runtime must allow.
  # A sidecar counts only its pod's GPUs. A DaemonSet counts the machine's, so list a pool for each of them.
  pool: ""

rdma:
  enabled: false
  # As your device plugin names it.
  resource: rdma/hca
  # Refuse to fall back to TCP.
  required: true
  # For the pods of nodes, as in `k8s.v1.cni.cncf.io/networks: rdma`.
  podAnnotations: {}

networkPolicy:
  enabled: true
  # Who may call the gateways, the routers, the engines and the nodes' gRPC. UCX stays between nodes.
  clients:
    - podSelector: {}
  # Who may scrape.
  monitoring:
    - namespaceSelector: {}
  # Who may scrape the engines. vLLM has one port for its metrics and its API, so they can send requests too.
  engineMonitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}

monitoring:
  # PodMonitors and a PrometheusRule. Without them, the pods and the engines' Service have prometheus.io annotations.
  operator: false
  # For those, so that your Prometheus selects them.
  labels: {}
  # A ConfigMap that Grafana's sidecar loads.
  dashboard: false
