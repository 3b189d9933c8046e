# In each test, `bad` must fire and `good` must not.
rule_files: [../../deploy/helm/kvrouterd/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'kvrouterd_engine_pages_total{job="bad", outcome="delivered"}', values: 0+600x120 72000+30x60}
      - {series: 'kvrouterd_engine_pages_total{job="bad", outcome="missing"}', values: 0+400x120 48000+970x60}
      - {series: 'kvrouterd_engine_pages_total{job="never", outcome="delivered"}', values: 0x180}
      - {series: 'kvrouterd_engine_pages_total{job="never", outcome="missing"}', values: 0+1000x180}
      - {series: 'kvrouterd_engine_pages_total{job="good", outcome="delivered"}', values: 0+600x120 72000+400x60}
      - {series: 'kvrouterd_engine_pages_total{job="good", outcome="missing"}', values: 0+400x120 48000+600x60}
      - {series: 'kvrouterd_engine_pages_total{job="idle", outcome="delivered"}', values: 0+600x120 72000x60}
      - {series: 'kvrouterd_engine_pages_total{job="idle", outcome="missing"}', values: 0+400x120 48000+1x60}
      - {series: 'kvrouterd_engine_pages_total{job="own cache", outcome="delivered"}', values: 0x180}
      - {series: 'kvrouterd_engine_pages_total{job="own cache", outcome="missing"}', values: 0+400x180}
      - {series: 'kvrouterd_lookup_pages_total{job="own cache", outcome="found"}', values: 0+600x180}
      # Its lookups find as much as ever.
      - {series: 'kvrouterd_lookup_pages_total{job="bad", outcome="found"}', values: 0+600x180}
    promql_expr_test:
      - expr: &firing count by (alertname, job, instance) (ALERTS{alertstate="firing"})
        eval_time: 110m
        exp_samples: [{labels: '{alertname="KvrouterdHitRateCollapsed", job="never"}', value: 1}]
      - expr: *firing
        eval_time: 160m
        exp_samples:
          - {labels: '{alertname="KvrouterdHitRateCollapsed", job="bad"}', value: 1}
          - {labels: '{alertname="KvrouterdHitRateCollapsed", job="never"}', value: 1}
  - interval: 1m
    input_series:
      - {series: 'kvrouterd_inventory_lag_seconds{instance="bad"}', values: 0+60x20}
      - {series: 'kvrouterd_inventory_lag_seconds{instance="good"}', values: 0x18 45 45}
      - {series: 'kvrouterd_checksum_failures_total{instance="bad"}', values: 0x15 1x4}
      - {series: 'kvrouterd_checksum_failures_total{instance="good"}', values: 3x20}
      - {series: 'kvrouterd_engine_pages_total{instance="bad", outcome="failed"}', values: 0+10x20}
      - {series: 'kvrouterd_engine_pages_total{instance="bad", outcome="delivered"}', values: 0+10x20}
      - {series: 'kvrouterd_engine_pages_total{instance="good", outcome="failed"}', values: 0+1x20}
      - {series: 'kvrouterd_engine_pages_total{instance="good", outcome="delivered"}', values: 0+99x20}
      - {series: 'kvrouterd_disk_degraded{instance="bad"}', values: 1x20}
      - {series: 'kvrouterd_disk_degraded{instance="good"}', values: 0x15 1 0x3}
      - {series: 'kvrouterd_rdma_ports{instance="bad"}', values: 1x20}
      - {series: 'kvrouterd_peer_transports{instance="bad", transport="tcp/eth0"}', values: 1x20}
      - {series: 'kvrouterd_rdma_ports{instance="good"}', values: 1x20}
      - {series: 'kvrouterd_peer_transports{instance="good", transport="rc_mlx5/mlx5_0:1"}', values: 1x20}
      - {series: 'kvrouterd_rdma_ports{instance="plain"}', values: 0x20}
      - {series: 'kvrouterd_peer_transports{instance="plain", transport="tcp/eth0"}', values: 1x20}
      - {series: 'kvrouterd_operations_total{instance="bad", op="store", outcome="full"}', values: 0+20x20}
      - {series: 'kvrouterd_operations_total{instance="bad", op="store", outcome="ok"}', values: 0+80x20}
      - {series: 'kvrouterd_operations_total{instance="good", op="store", outcome="full"}', values: 0+1x20}
      - {series: 'kvrouterd_operations_total{instance="good", op="store", outcome="ok"}', values: 0+99x20}
      - {series: 'kvrouterd_peer_failures_total{instance="bad"}', values: 0+1x20}
      - {series: 'kvrouterd_peer_failures_total{instance="good"}', values: 0x10 2x9}
      - {series: 'kvrouterd_refused_calls_total{instance="bad", reason="token"}', values: 0+60x20}
      - {series: 'kvrouterd_refused_calls_total{instance="good", reason="token"}', values: 0x17 1x2}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvrouterdInventoryStale", instance="bad"}', value: 1}
          - {labels: '{alertname="KvrouterdChecksumFailures", instance="bad"}', value: 1}
          - {labels: '{alertname="KvrouterdLoadsFailing", instance="bad"}', value: 1}
          - {labels: '{alertname="KvrouterdDiskDegraded", instance="bad"}', value: 1}
          - {labels: '{alertname="KvrouterdTcpFallback", instance="bad"}', value: 1}
          - {labels: '{alertname="KvrouterdPoolExhausted", instance="bad"}', value: 1}
          - {labels: '{alertname="KvrouterdPeerFailures", instance="bad"}', value: 1}
          - {labels: '{alertname="KvrouterdCallsRefused", instance="bad"}', value: 1}
  - interval: 1m
    input_series:
      - {series: 'kvrouterd_gateway_engines{instance="bad", state="up"}', values: 2x20 0x19}
      - {series: 'kvrouterd_gateway_engines{instance="good", state="up"}', values: 0x20 2x19}
      - {series: 'kvrouterd_gateway_engines{instance="good", state="down"}', values: 0x40}
      - {series: 'kvrouterd_gateway_problems{instance="bad", kind="no_engines"}', values: 1x40}
      - {series: 'kvrouterd_gateway_problems{instance="bad", kind="wrong_hits"}', values: 0x30 1x9}
      - {series: 'kvrouterd_gateway_problems{instance="good", kind="no_router"}', values: 0x38 1 1}
      - {series: 'kvrouterd_gateway_problems{instance="bad", kind="no_events"}', values: 1x40}
      - {series: 'kvrouterd_gateway_problems{instance="good", kind="engine_down"}', values: 0x25 1x14}
      - {series: 'kvrouterd_gateway_requests_total{instance="bad", outcome="unavailable"}', values: 0+10x40}
      - {series: 'kvrouterd_gateway_requests_total{instance="bad", outcome="ok"}', values: 0+90x40}
      - {series: 'kvrouterd_gateway_requests_total{instance="good", outcome="refused"}', values: 0+50x40}
      - {series: 'kvrouterd_gateway_requests_total{instance="good", outcome="broken"}', values: 0+1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="KvrouterdGatewayHasNoEngine", instance="bad"}', value: 1}
          - {labels: '{alertname="KvrouterdGatewayNotRoutingByCache", instance="bad"}', value: 1}
          - {labels: '{alertname="KvrouterdGatewayImpaired", instance="bad"}', value: 1}
          - {labels: '{alertname="KvrouterdGatewayRequestsFailing", instance="bad"}', value: 1}
