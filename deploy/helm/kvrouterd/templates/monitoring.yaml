{{- if .Values.monitoring.operator }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "kvrouterd.metadata" (list . "daemons") }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "kvrouterd.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
{{- if .Values.engine.enabled }}
---
# Apart from the daemons, since a gateway's port for requests is named `http` too.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "kvrouterd.metadata" (list . "engine") }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "kvrouterd.selector" (list . "engine") | nindent 6 }}
  podMetricsEndpoints:
    - port: http
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "kvrouterd.metadata" (list . "alerts") }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
{{ include "kvrouterd.metadata" (list . "dashboard") }}
    grafana_dashboard: "1"
data:
  kvrouterd.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
