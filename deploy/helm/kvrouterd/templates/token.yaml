{{- if and .Values.auth.token.enabled (not .Values.auth.token.existingSecret) }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (printf "%s-token" (include "kvrouterd.name" .)) }}
apiVersion: v1
kind: Secret
{{ include "kvrouterd.metadata" (list . "token") }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $earlier | quote }}
{{- end }}
