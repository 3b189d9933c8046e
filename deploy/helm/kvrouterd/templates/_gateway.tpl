{{/* Not empty if there is a gateway. It needs some way to find the engines. */}}
{{- define "kvrouterd.hasGateway" -}}
{{- $gateway := .Values.gateway | default dict }}
{{- if $gateway.enabled }}
{{- $listed := or (hasKey $gateway.settings "engine-url") (hasKey .Values.node.settings "engine-url") }}
{{- if or (eq .Values.node.mode "sidecar") .Values.engine.hostPort $listed }}true{{ end }}
{{- end }}
{{- end }}

{{/* Where vLLM publishes its KV events, or empty if the chart leaves them alone. They hold prompts' tokens, so they stay on the machine. */}}
{{- define "kvrouterd.eventsEndpoint" -}}
{{- if and .Values.engine.enabled .Values.engine.events (not (hasKey .Values.node.settings "engine-events")) }}
{{- if eq .Values.node.mode "sidecar" }}tcp://127.0.0.1:5557
{{- else if .Values.engine.hostPort }}ipc:///dev/shm/kvrouterd/engine-events
{{- end }}
{{- end }}
{{- end }}
