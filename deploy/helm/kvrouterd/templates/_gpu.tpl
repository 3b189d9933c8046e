{{- define "kvrouterd.engineResources" -}}
{{- $resources := deepCopy .Values.engine.resources }}
{{- if .Values.gpu.count }}
{{- $_ := merge $resources (dict "limits" (dict .Values.gpu.resource .Values.gpu.count)) }}
{{- end }}
{{- toJson $resources }}
{{- end }}

{{/* How many GPUs the pod is given, if its sidecar must learn which they are. Otherwise empty. */}}
{{- define "kvrouterd.podGpus" -}}
{{- $isChosen := or (hasKey .Values.node.env "CUDA_VISIBLE_DEVICES") (hasKey .Values.node.env "NVIDIA_VISIBLE_DEVICES") }}
{{- if and (eq .Values.node.mode "sidecar") (contains "cuda" (toString .Values.gpu.pool)) (not $isChosen) }}
{{- dig "limits" .Values.gpu.resource "" (include "kvrouterd.engineResources" . | fromJson) | default "" }}
{{- end }}
{{- end }}

{{/*
A GPU belongs to one running container, and the node starts before the engine. The kubelet passes the
devices of a finished init container on to the engine, so this one sees the engine's GPUs and writes them down.
*/}}
{{- define "kvrouterd.findGpusContainer" -}}
name: find-gpus
{{ include "kvrouterd.container" . }}
command: [sh, -ec, 'nvidia-smi --query-gpu=uuid --format=csv,noheader >/tmp/lines; paste -sd, /tmp/lines >/tmp/gpus']
resources:
  requests: {cpu: 10m}
  limits:
    memory: 256Mi
    {{ .Values.gpu.resource }}: {{ include "kvrouterd.podGpus" . }}
volumeMounts:
  - {name: node-tmp, mountPath: /tmp}
{{- end }}
