{{/*
When a pod is deleted, the kubelet starts the preStop hooks of all its containers at once. It signals a sidecar
only after the engine has exited.
*/}}

{{/* `helm upgrade --reuse-values` leaves new values unset. */}}
{{- define "kvrouterd.engineDrainSeconds" -}}
{{ .Values.engine.drainSeconds | default 60 | int }}
{{- end }}

{{- define "kvrouterd.nodeSocket" -}}
{{- $settings := .Values.node.settings -}}
unix:{{ get $settings "socket" | default (printf "%s/node.sock" (get $settings "state-dir" | default "/dev/shm/kvrouterd")) }}
{{- end }}

{{/*
The hook is the node's own, so a restart of the engine's container cannot leave the node drained.
The pool ends with the pod. Only its hottest quarter goes to the peers, since they evict pages to take it.
*/}}
{{- define "kvrouterd.sidecarDrain" -}}
lifecycle:
  preStop:
    exec:
      command:
        - kvrouterd
        - drain
        - --node={{ include "kvrouterd.nodeSocket" . }}
        - --max-size={{ mul (include "kvrouterd.mebibytes" .Values.node.hostPool) 256 }}KiB
        - --timeout={{ include "kvrouterd.engineDrainSeconds" . }}s
{{- end }}

{{/*
Keeps a DaemonSet's node drained while the machine's one engine stops. The file says that the drain is this
container's and not an operator's. It outlives a pod that is killed, so the next pod resumes the node.
*/}}
{{- define "kvrouterd.drainContainer" -}}
{{- $file := "/dev/shm/kvrouterd/drained-for-engine" }}
{{- $flags := printf "--node=%s --timeout=5s" (include "kvrouterd.nodeSocket" .) -}}
name: drain
restartPolicy: Always
{{ include "kvrouterd.container" . }}
command:
  - sh
  - -c
  - |
    resume() { if [ -e {{ $file }} ]; then kvrouterd resume {{ $flags }} && rm {{ $file }}; fi; }
    trap 'kill $!; resume; exit 0' TERM
    sleep infinity &
    resume
    wait
lifecycle:
  preStop:
    exec:
      command:
        - sh
        - -c
        - if kvrouterd drain --no-copy --json {{ $flags }} | grep false; then touch {{ $file }}; fi
resources:
  requests: {cpu: 10m, memory: 16Mi}
  limits: {memory: 256Mi}
volumeMounts:
  - {name: state, mountPath: /dev/shm/kvrouterd}
{{- end }}
