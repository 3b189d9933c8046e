{{- define "kvrouterd.name" -}}
{{- ternary .Release.Name (printf "%s-kvrouterd" .Release.Name) (contains "kvrouterd" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "kvrouterd.labels" -}}
app.kubernetes.io/name: kvrouterd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "kvrouterd.selector" -}}
{{ include "kvrouterd.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root and a name's suffix. */}}
{{- define "kvrouterd.metadata" -}}
metadata:
  name: {{ include "kvrouterd.name" (first .) }}-{{ last . }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{- include "kvrouterd.labels" (first .) | nindent 4 }}
{{- end }}

{{- define "kvrouterd.wildcard" -}}
{{ ternary "[::]" "0.0.0.0" .Values.ipv6 }}
{{- end }}

{{/* Takes the root and a port. */}}
{{- define "kvrouterd.scrape" -}}
{{- if not (first .).Values.monitoring.operator -}}
prometheus.io/scrape: "true"
prometheus.io/port: {{ last . | quote }}
{{- end }}
{{- end }}

{{- define "kvrouterd.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/*
Takes the root, the chart's own settings and the operator's. They become variables, so that
`kubectl exec ... kvrouterd status` needs no flags.
*/}}
{{- define "kvrouterd.settings" -}}
{{- $values := (first .).Values }}
{{- $settings := merge (dict "log-format" "json") (index . 1) }}
{{- if $values.auth.token.enabled }}
{{- $_ := set $settings "token-file" "/run/secrets/kvrouterd-token/token" }}
{{- end }}
{{- if $values.auth.tlsSecret }}
{{- range $name, $file := dict "tls-ca" "ca.crt" "tls-cert" "tls.crt" "tls-key" "tls.key" }}
{{- $_ := set $settings $name (printf "/run/secrets/kvrouterd-tls/%s" $file) }}
{{- end }}
{{- end }}
{{- range $name, $value := last . }}
{{- $_ := set $settings $name $value }}
{{- end }}
{{- if not (or $values.auth.token.enabled $values.auth.tlsSecret (get $settings "insecure")) }}
{{- fail "set auth.token.enabled or auth.tlsSecret, or `insecure: true` in router.settings and node.settings" }}
{{- end }}
{{- range $name, $value := $settings }}
- name: KVROUTERD_{{ $name | upper | replace "-" "_" }}
  value: {{ ternary (join "," $value) (toJson $value | trimAll "\"") (or (kindIs "slice" $value) (kindIs "string" $value)) | quote }}
{{- end }}
{{- end }}

{{/* Takes the root and an image. */}}
{{- define "kvrouterd.image" -}}
image: {{ last . | quote }}
{{- with (first .).Values.imagePullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
{{- end }}

{{/* Takes a list, which may be unset, and continues a YAML list with it. */}}
{{- define "kvrouterd.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "kvrouterd.container" -}}
{{ include "kvrouterd.image" (list . .Values.image) }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "kvrouterd.daemon" -}}
{{ include "kvrouterd.container" . }}
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  timeoutSeconds: 5
  # A stuck daemon cannot drain, so its restart does not wait for the pod's grace period.
  terminationGracePeriodSeconds: 30
{{- end }}

{{- define "kvrouterd.secretMounts" -}}
{{- if .Values.auth.token.enabled }}
- {name: token, mountPath: /run/secrets/kvrouterd-token, readOnly: true}
{{- end }}
{{- if .Values.auth.tlsSecret }}
- {name: tls, mountPath: /run/secrets/kvrouterd-tls, readOnly: true}
{{- end }}
{{- end }}

{{- define "kvrouterd.secretVolumes" -}}
{{- if .Values.auth.token.enabled }}
- name: token
  secret:
    secretName: {{ .Values.auth.token.existingSecret | default (printf "%s-token" (include "kvrouterd.name" .)) | quote }}
    defaultMode: 288 # 0440
{{- end }}
{{- if .Values.auth.tlsSecret }}
- name: tls
  secret: {secretName: {{ .Values.auth.tlsSecret | quote }}, defaultMode: 288}
{{- end }}
{{- end }}
