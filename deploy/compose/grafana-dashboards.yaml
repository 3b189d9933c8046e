apiVersion: 1
providers:
  - {name: kvrouterd, type: file, options: {path: /etc/grafana/dashboards}}
