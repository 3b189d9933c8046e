groups:
  - name: kvrouterd
    rules:
      - alert: KvrouterdHitRateCollapsed
        # Under a quarter of the earlier rate while engines are asking. A fleet that has never delivered a page
        # is fine if its lookups find some, since the engines' own caches may have them too.
        expr: |
          (
            (
                sum by (job, namespace) (rate(kvrouterd_engine_pages_total{outcome="delivered"}[10m]))
              / (sum by (job, namespace) (rate(kvrouterd_engine_pages_total[10m])) > 1)
            ) <= on (job, namespace) (
                0.25 * sum by (job, namespace) (rate(kvrouterd_engine_pages_total{outcome="delivered"}[6h] offset 10m))
              / (sum by (job, namespace) (rate(kvrouterd_engine_pages_total[6h] offset 10m)) > 0)
            )
          ) unless on (job, namespace) (
              sum by (job, namespace) (rate(kvrouterd_engine_pages_total{outcome!="missing"}[6h])) == 0
            and sum by (job, namespace) (rate(kvrouterd_lookup_pages_total{outcome="found"}[10m])) > 0
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Engines get {{ $value | humanizePercentage }} of the pages that they ask for.
          action: Run `kvrouterd status`. Look for failing loads, a changed model, layout or hash seed, and a stale inventory.
      - alert: KvrouterdLoadsFailing
        expr: |
          sum without (outcome) (rate(kvrouterd_engine_pages_total{outcome="failed"}[5m]))
          / sum without (outcome) (rate(kvrouterd_engine_pages_total{outcome!="missing"}[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Loads on {{ $labels.instance }} fail for {{ $value | humanizePercentage }} of their pages.
          action: Run `kvrouterd doctor` there, which checks each peer. The engine's log names the cause.
      - alert: KvrouterdDiskDegraded
        expr: max_over_time(kvrouterd_disk_degraded[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The disk pool of {{ $labels.instance }} takes no pages.
          action: Run `kvrouterd status`, which names the error. Free space, or check the disk.
      - alert: KvrouterdInventoryStale
        expr: kvrouterd_inventory_lag_seconds > 30
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A router is missing the pages of {{ $labels.instance }}.
          action: Run `kvrouterd doctor` on that node. Check the routers, the network and the credentials.
      - alert: KvrouterdChecksumFailures
        expr: increase(kvrouterd_checksum_failures_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} found corrupt pages, and did not deliver them."
          action: Check the memory, disks and network of that machine and its peers. Drain it if this repeats.
      - alert: KvrouterdTcpFallback
        expr: kvrouterd_peer_transports{transport=~".*tcp/.*"} > 0 and ignoring (transport) kvrouterd_rdma_ports > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has RDMA, but reads over {{ $labels.transport }}."
          action: Run `kvrouterd doctor` at both ends, then set --require-rdma.
      - alert: KvrouterdPoolExhausted
        # A full pool is normal. One that cannot make room is not.
        expr: |
          sum without (op, outcome) (rate(kvrouterd_operations_total{op=~"store|load", outcome="full"}[5m]))
          / sum without (op, outcome) (rate(kvrouterd_operations_total{op=~"store|load"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no room for {{ $value | humanizePercentage }} of its transfers."
          action: Enlarge the pool or the tenant's quota, or free pinned pages and handoffs.
      - alert: KvrouterdPeerFailures
        expr: increase(kvrouterd_peer_failures_total[10m]) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Links of {{ $labels.instance }} keep failing.
          action: Its log names the peers. Run `kvrouterd doctor` there, and check that UCX's ports are open.
      - alert: KvrouterdCallsRefused
        expr: rate(kvrouterd_refused_calls_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing calls for their {{ $labels.reason }}."
          action: Finish the token's rotation or the upgrade. If there is none, find out who is calling.
      - alert: KvrouterdGatewayHasNoEngine
        expr: kvrouterd_gateway_engines{state="up"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Gateway {{ $labels.instance }} has no healthy engine, and refuses every request.
          action: Run `kvrouterd status`. Check the engines, and their nodes' --engine-url.
      - alert: KvrouterdGatewayNotRoutingByCache
        # Every kind that the other alerts do not cover.
        expr: kvrouterd_gateway_problems{kind!~"no_engines|engine_down|no_events|not_probed|tokenizer_differs"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Gateway {{ $labels.instance }} has fallen back to affinity: {{ $labels.kind }}."
          action: Run `kvrouterd status`, which names the engine or model, the cause and the fix.
      - alert: KvrouterdGatewayImpaired
        expr: kvrouterd_gateway_problems{kind=~"engine_down|no_events|not_probed|tokenizer_differs"} > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Gateway {{ $labels.instance }} routes less well than it could: {{ $labels.kind }}."
          action: Run `kvrouterd status`, which names the engine or model, the cause and the fix.
      - alert: KvrouterdGatewayRequestsFailing
        expr: |
          sum without (outcome) (rate(kvrouterd_gateway_requests_total{outcome=~"overloaded|unavailable|broken"}[5m]))
          / sum without (outcome) (rate(kvrouterd_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Gateway {{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests.
          action: See their outcomes on the dashboard. Add engines or gateways if they are overloaded, and otherwise read its log.
