{{- if .Values.networkPolicy.enabled }}
{{- $nodes := include "kvrouterd.selector" (list . (include "kvrouterd.nodeComponent" .)) }}
{{- $routers := include "kvrouterd.selector" (list . "router") }}
{{- $gateways := and (include "kvrouterd.hasGateway" .) (include "kvrouterd.selector" (list . "gateway")) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvrouterd.metadata" (list . "router") }}
spec:
  podSelector:
    matchLabels: {{- $routers | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- $nodes | nindent 14 }}
      ports: [{port: 7400}, {port: 7403}]
    {{- if $gateways }}
    - from:
        - podSelector:
            matchLabels: {{- $gateways | nindent 14 }}
      ports: [{port: 7400}, {port: 7403}]
    {{- end }}
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{port: 7400, endPort: 7402}]
    - from: {{ toJson .Values.networkPolicy.monitoring }}
      ports: [{port: 7401}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvrouterd.metadata" (list . "node") }}
spec:
  podSelector:
    matchLabels: {{- $nodes | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Only nodes may reach the ports for pages: 7412 for `transport: tcp`, and the range for UCX.
    - from:
        - podSelector:
            matchLabels: {{- $nodes | nindent 14 }}
      ports: [{port: 7410}, {port: 7412}, {port: 7420, endPort: 7483}]
    # For `kvrouterd status` in a router's pod.
    - from:
        - podSelector:
            matchLabels: {{- $routers | nindent 14 }}
      ports: [{port: 7410}]
    {{- if $gateways }}
    - from:
        - podSelector:
            matchLabels: {{- $gateways | nindent 14 }}
      ports: [{port: 7410}, {port: 8000}]
    {{- end }}
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{port: 7410}, {port: 8000}]
    - from: {{ toJson .Values.networkPolicy.monitoring }}
      ports: [{port: 7411}]
    {{- /* An empty `from` would admit everyone. */}}
    {{- with and (eq .Values.node.mode "sidecar") .Values.networkPolicy.engineMonitoring }}
    - from: {{ toJson . }}
      ports: [{port: 8000}]
    {{- end }}
{{- if $gateways }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvrouterd.metadata" (list . "gateway") }}
spec:
  podSelector:
    matchLabels: {{- $gateways | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Requests and the picker take no token, so only this guards them.
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{port: 8080}, {port: 7431, endPort: 7432}{{ if .Values.gateway.picker }}, {port: 9002}{{ end }}]
    - from: {{ toJson .Values.networkPolicy.monitoring }}
      ports: [{port: 7431}]
{{- end }}
{{- end }}
