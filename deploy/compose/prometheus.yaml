global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [/etc/prometheus/alerts.yaml]
scrape_configs:
  - job_name: kvrouterd
    static_configs:
      - targets: ["router:7401", "node-a:7411", "node-b:7411", "gateway:7431"]
