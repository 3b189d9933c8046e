{{- if .Values.engine.enabled }}
{{- $selector := include "kvrouterd.selector" (list . "engine") }}
{{- $sidecar := eq .Values.node.mode "sidecar" }}
{{- $transfer := dict "kv_connector" "KvrouterdConnector" "kv_connector_module_path" "kvrouterd_client.connectors.vllm" }}
{{- $_ := merge $transfer (dict "kv_role" "kv_both" "kv_load_failure_policy" "recompute") }}
{{- $_ := set $transfer "kv_connector_extra_config" .Values.engine.connector }}
{{- $drainSeconds := include "kvrouterd.engineDrainSeconds" . }}
{{- $extraVolumes := concat (.Values.engine.extraVolumes | default list) (and $sidecar .Values.node.extraVolumes | default list) }}
apiVersion: apps/v1
kind: Deployment
{{ include "kvrouterd.metadata" (list . "engine") }}
spec:
  replicas: {{ .Values.engine.replicas }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      {{- if $sidecar }}
      annotations: {{- include "kvrouterd.nodeAnnotations" . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "kvrouterd.pod" . | nindent 6 }}
      {{- include "kvrouterd.placement" . | nindent 6 }}
      # The engine's pause, its requests, and 20 s for it and then its sidecar to exit.
      terminationGracePeriodSeconds: {{ add $drainSeconds 30 }}
      {{- if $sidecar }}
      initContainers:
        {{- if include "kvrouterd.podGpus" . }}
        - {{- include "kvrouterd.findGpusContainer" . | nindent 10 }}
        {{- end }}
        # It has no readiness probe, but the pod is not ready while it is not running.
        - restartPolicy: Always
          {{- include "kvrouterd.nodeContainer" . | nindent 10 }}
          {{- include "kvrouterd.sidecarDrain" . | nindent 10 }}
      {{- else if .Values.engine.hostPort }}
      initContainers:
        - {{- include "kvrouterd.drainContainer" . | nindent 10 }}
      {{- end }}
      containers:
        - name: vllm
          {{- include "kvrouterd.image" (list . .Values.engine.image) | nindent 10 }}
          command: [vllm, serve]
          args:
            - {{ .Values.engine.model | quote }}
            - "--host={{ ternary "::" "0.0.0.0" .Values.ipv6 }}"
            # Without it, vLLM aborts its requests at SIGTERM.
            - --shutdown-timeout={{ $drainSeconds }}
            - --kv-transfer-config
            - {{ toJson $transfer | quote }}
            {{- with include "kvrouterd.eventsEndpoint" . }}
            {{- $replay := ternary "tcp://127.0.0.1:5857" (printf "%s-replay" .) $sidecar }}
            - --kv-events-config
            - {{ dict "enable_kv_cache_events" true "publisher" "zmq" "endpoint" . "replay_endpoint" $replay | toJson | quote }}
            {{- end }}
            {{- range .Values.engine.args }}
            - {{ quote . }}
            {{- end }}
          env:
            # The image has neither a name nor a home for this user.
            - {name: HOME, value: /home/engine}
            - {name: USER, value: engine}
            # Block hashes can depend on this, and must be equal in all engines.
            - {name: PYTHONHASHSEED, value: "0"}
            {{- range .Values.engine.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8000
              {{- if and .Values.engine.hostPort (not $sidecar) }}
              hostPort: {{ .Values.engine.hostPort }}
              {{- end }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            # After SIGTERM it aborts each new request, so the gateways and the Service must stop sending first.
            preStop:
              exec: {command: [sleep, "10"]}
          resources: {{ include "kvrouterd.engineResources" . }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/engine}
            - {name: shm, mountPath: /dev/shm}
            - {name: state, mountPath: /dev/shm/kvrouterd}
            {{- include "kvrouterd.items" .Values.engine.extraVolumeMounts | trim | nindent 12 }}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
        {{- include "kvrouterd.stateVolume" . | nindent 8 }}
        {{- if $sidecar }}
        {{- include "kvrouterd.nodeVolumes" . | nindent 8 }}
        {{- end }}
        {{- /* The engine and its sidecar may list the same volume. */}}
        {{- include "kvrouterd.items" (uniq $extraVolumes) | trim | nindent 8 }}
---
apiVersion: v1
kind: Service
{{ include "kvrouterd.metadata" (list . "engine") }}
  # A pod's annotations name one port, and a sidecar has taken it.
  annotations: {{- include "kvrouterd.scrape" (list . 8000) | nindent 4 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: 8000}
{{- end }}
