{{- $any := include "kvrouterd.wildcard" . }}
{{- $selector := include "kvrouterd.selector" (list . "router") }}
{{- $settings := dict "listen" (printf "%s:7400" $any) "http" (printf "%s:7401" $any) "tcp-port" "7403" }}
{{- if .Values.auth.tlsSecret }}
{{- $_ := set $settings "https" (printf "%s:7402" $any) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "kvrouterd.metadata" (list . "router") }}
spec:
  replicas: {{ .Values.router.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations: {{- include "kvrouterd.scrape" (list . 7401) | nindent 8 }}
    spec:
      {{- include "kvrouterd.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.router.nodeSelector }}
      tolerations: {{ toJson .Values.router.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      containers:
        - name: router
          args: [router]
          {{- include "kvrouterd.daemon" . | nindent 10 }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            initialDelaySeconds: {{ .Values.router.readyDelaySeconds }}
            timeoutSeconds: 5
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: metrics, containerPort: 7401}
          env: {{- include "kvrouterd.settings" (list . $settings .Values.router.settings) | trim | nindent 12 }}
          resources: {{ toJson .Values.router.resources }}
          volumeMounts:
            {{- include "kvrouterd.secretMounts" . | trim | nindent 12 }}
            {{- include "kvrouterd.items" .Values.router.extraVolumeMounts | trim | nindent 12 }}
      volumes:
        {{- include "kvrouterd.secretVolumes" . | trim | nindent 8 }}
        {{- include "kvrouterd.items" .Values.router.extraVolumes | trim | nindent 8 }}
---
# For gateways and for nodes, which feed every router, and must find a new one before it can be ready.
apiVersion: v1
kind: Service
{{ include "kvrouterd.metadata" (list . "routers") }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: grpc, port: 7400}
---
# For `RouterClient` and other callers, which need any router that is ready.
apiVersion: v1
kind: Service
{{ include "kvrouterd.metadata" (list . "router") }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: grpc, port: 7400}
    - {{ ternary "{name: http, port: 7401}" "{name: https, port: 7402}" (not .Values.auth.tlsSecret) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "kvrouterd.metadata" (list . "router") }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $selector | nindent 6 }}
