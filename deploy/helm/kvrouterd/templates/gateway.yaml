{{- if include "kvrouterd.hasGateway" . }}
{{- $gateway := .Values.gateway }}
{{- $any := include "kvrouterd.wildcard" . }}
{{- $selector := include "kvrouterd.selector" (list . "gateway") }}
{{- /* It calls the routers and the nodes as a node does. */}}
{{- $settings := pick .Values.node.settings "router" "insecure" "tls-name" "mutual-tls" }}
{{- if not (hasKey $settings "router") }}
{{- $_ := set $settings "router" (printf "%s-routers.%s.svc:7400" (include "kvrouterd.name" .) .Release.Namespace) }}
{{- end }}
{{- $_ := set $settings "listen" (printf "%s:8080" $any) }}
{{- $_ := set $settings "http" (printf "%s:7431" $any) }}
{{- $_ := set $settings "drain-timeout" (printf "%ds" (int $gateway.drainSeconds)) }}
{{- if .Values.auth.tlsSecret }}
{{- $_ := set $settings "https" (printf "%s:7432" $any) }}
{{- end }}
{{- if $gateway.picker }}
{{- $_ := set $settings "picker-listen" (printf "%s:9002" $any) }}
{{- end }}
{{- with .Values.engine.connector.tenant }}
{{- $_ := set $settings "tenant" . }}
{{- end }}
{{- if $gateway.engineKeySecret }}
{{- $_ := set $settings "engine-key-file" "/run/secrets/kvrouterd-engine-key/key" }}
{{- end }}
{{- if hasKey $gateway.settings "drain-timeout" }}
{{- fail "set gateway.drainSeconds, which also sets the grace period, in place of gateway.settings.drain-timeout" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "kvrouterd.metadata" (list . "gateway") }}
spec:
  replicas: {{ $gateway.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations: {{- include "kvrouterd.scrape" (list . 7431) | nindent 8 }}
    spec:
      {{- include "kvrouterd.pod" . | nindent 6 }}
      nodeSelector: {{ toJson $gateway.nodeSelector }}
      tolerations: {{ toJson $gateway.tolerations }}
      terminationGracePeriodSeconds: {{ add $gateway.drainSeconds 20 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      containers:
        - name: gateway
          args: [gateway]
          {{- include "kvrouterd.daemon" . | nindent 10 }}
          # It may have a tokenizer to download.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          lifecycle:
            # It stops listening at SIGTERM, and the Service takes a moment to stop sending to it.
            preStop:
              exec: {command: [sleep, "10"]}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 7431}
            {{- if $gateway.picker }}
            - {name: picker, containerPort: 9002}
            {{- end }}
          env:
            - {name: HF_HOME, value: /tmp/huggingface}
            {{- include "kvrouterd.settings" (list . $settings $gateway.settings) | trim | nindent 12 }}
            {{- range $gateway.env }}
            - {{ toJson . }}
            {{- end }}
          resources: {{ toJson $gateway.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $gateway.engineKeySecret }}
            - {name: engine-key, mountPath: /run/secrets/kvrouterd-engine-key, readOnly: true}
            {{- end }}
            {{- include "kvrouterd.secretMounts" . | trim | nindent 12 }}
            {{- include "kvrouterd.items" $gateway.extraVolumeMounts | trim | nindent 12 }}
      volumes:
        # For tokenizers, and for audio on its way to an engine.
        - {name: tmp, emptyDir: {sizeLimit: 2Gi}}
        {{- with $gateway.engineKeySecret }}
        - {name: engine-key, secret: {secretName: {{ quote . }}, defaultMode: 288}}
        {{- end }}
        {{- include "kvrouterd.secretVolumes" . | trim | nindent 8 }}
        {{- include "kvrouterd.items" $gateway.extraVolumes | trim | nindent 8 }}
---
apiVersion: v1
kind: Service
{{ include "kvrouterd.metadata" (list . "gateway") }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: 8080}
    {{- if $gateway.picker }}
    - {name: picker, port: 9002, appProtocol: http2}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "kvrouterd.metadata" (list . "gateway") }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- end }}
