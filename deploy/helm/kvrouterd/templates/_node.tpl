{{- define "kvrouterd.mebibytes" -}}
{{ mul (regexFind "[0-9]+" . | atoi) (ternary 1024 1 (hasSuffix "Gi" .)) }}
{{- end }}

{{/* The pool, and the files that the node keeps beside it, in MiB. */}}
{{- define "kvrouterd.stateSize" -}}
{{- $pool := include "kvrouterd.mebibytes" .Values.node.hostPool | atoi -}}
{{ add $pool (div $pool 32) 64 }}
{{- end }}

{{/* The component whose pods hold the nodes. */}}
{{- define "kvrouterd.nodeComponent" -}}
{{ ternary "engine" "node" (eq .Values.node.mode "sidecar") }}
{{- end }}

{{- define "kvrouterd.nodeAnnotations" -}}
{{ include "kvrouterd.scrape" (list . 7411) }}
{{- if and .Values.rdma.enabled .Values.rdma.podAnnotations }}
{{ toYaml .Values.rdma.podAnnotations }}
{{- end }}
{{- end }}

{{- define "kvrouterd.placement" -}}
nodeSelector: {{ toJson .Values.node.nodeSelector }}
tolerations: {{ toJson .Values.node.tolerations }}
{{- with .Values.gpu.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- if and .Values.gpu.pool (eq .Values.node.mode "daemonset") }}
# CUDA IPC across pods.
hostIPC: true
hostPID: true
{{- else if .Values.gpu.pool }}
shareProcessNamespace: true
{{- end }}
{{- end }}

{{- define "kvrouterd.stateVolume" -}}
- name: state
{{- if eq .Values.node.mode "sidecar" }}
  emptyDir: {medium: Memory, sizeLimit: {{ include "kvrouterd.stateSize" . }}Mi}
{{- else }}
  hostPath: {path: {{ .Values.node.hostPath | quote }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}

{{- define "kvrouterd.nodeVolumes" -}}
# UCX needs a /tmp.
- {name: node-tmp, emptyDir: {sizeLimit: 64Mi}}
{{- include "kvrouterd.secretVolumes" . }}
{{- end }}

{{- define "kvrouterd.nodeContainer" -}}
{{- $any := include "kvrouterd.wildcard" . }}
{{- $memory := add (include "kvrouterd.stateSize" .) (include "kvrouterd.mebibytes" .Values.node.overhead) }}
{{- /* Brackets suit an address of either family. */}}
{{- $settings := dict "listen" (printf "%s:7410" $any) "http" (printf "%s:7411" $any) "advertise" "[$(POD_IP)]:7410" }}
{{- $_ := set $settings "router" (printf "%s-routers.%s.svc:7400" (include "kvrouterd.name" .) .Release.Namespace) }}
{{- $_ := set $settings "host-pool" .Values.node.hostPool }}
{{- $_ := set $settings "host-label" "$(MACHINE)" }}
{{- if eq .Values.node.mode "sidecar" }}
{{- $_ := set $settings "engine-url" (ternary "http://[$(POD_IP)]:8000" "http://$(POD_IP):8000" .Values.ipv6) }}
{{- else if .Values.engine.hostPort }}
{{- $_ := set $settings "engine-url" (printf (ternary "http://[$(HOST_IP)]:%d" "http://$(HOST_IP):%d" .Values.ipv6) (int .Values.engine.hostPort)) }}
{{- end }}
{{- with include "kvrouterd.eventsEndpoint" . }}
{{- $_ := set $settings "engine-events" . }}
{{- /* vLLM connects to an address, and listens on a path. */}}
{{- $_ := set $settings "engine-events-bind" (hasPrefix "tcp" .) }}
{{- end }}
{{- if and .Values.rdma.enabled .Values.rdma.required }}
{{- $_ := set $settings "require-rdma" true }}
{{- end }}
{{- with .Values.gpu.pool }}
{{- $_ := set $settings "gpu-pool" . }}
{{- end }}
{{- if hasKey .Values.node.settings "host-pool" }}
{{- fail "set node.hostPool, which also sizes the memory, in place of node.settings.host-pool" }}
{{- end -}}
name: node
{{- if include "kvrouterd.podGpus" . }}
command: [sh, -ec, 'read -r CUDA_VISIBLE_DEVICES </tmp/gpus; export CUDA_VISIBLE_DEVICES; exec kvrouterd "$@"', sh]
{{- end }}
args: [node]
{{ include "kvrouterd.daemon" . }}
startupProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  failureThreshold: 300
ports:
  - {name: peers, containerPort: 7410}
  - {name: metrics, containerPort: 7411}
env:
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
  - {name: MACHINE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  - {name: UCX_TCP_PORT_RANGE, value: 7420-7483}
  {{- if .Values.gpu.pool }}
  - {name: NVIDIA_VISIBLE_DEVICES, value: all}
  {{- end }}
  {{- include "kvrouterd.settings" (list . $settings .Values.node.settings) | trim | nindent 2 }}
  {{- range $name, $value := .Values.node.env }}
  - {name: {{ quote $name }}, value: {{ quote $value }}}
  {{- end }}
resources:
  requests: {cpu: {{ .Values.node.cpu | quote }}, memory: {{ $memory }}Mi}
  limits:
    memory: {{ $memory }}Mi
    {{- if .Values.rdma.enabled }}
    {{ .Values.rdma.resource }}: 1
    {{- end }}
volumeMounts:
  - {name: state, mountPath: /dev/shm/kvrouterd}
  - {name: node-tmp, mountPath: /tmp}
  {{- include "kvrouterd.secretMounts" . | trim | nindent 2 }}
  {{- include "kvrouterd.items" .Values.node.extraVolumeMounts | trim | nindent 2 }}
{{- end }}
