{{- if eq .Values.node.mode "daemonset" }}
{{- $selector := include "kvrouterd.selector" (list . "node") }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "kvrouterd.metadata" (list . "node") }}
spec:
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations: {{- include "kvrouterd.nodeAnnotations" . | nindent 8 }}
    spec:
      {{- include "kvrouterd.pod" . | nindent 6 }}
      {{- include "kvrouterd.placement" . | nindent 6 }}
      initContainers:
        # The kubelet makes a host folder as root.
        - name: own-folder
          {{- include "kvrouterd.image" (list . .Values.image) | nindent 10 }}
          command: [chown, "10001:10001", /dev/shm/kvrouterd]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: state, mountPath: /dev/shm/kvrouterd}
      containers:
        - readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          {{- include "kvrouterd.nodeContainer" . | nindent 10 }}
      volumes:
        {{- include "kvrouterd.stateVolume" . | nindent 8 }}
        {{- include "kvrouterd.nodeVolumes" . | nindent 8 }}
        {{- include "kvrouterd.items" .Values.node.extraVolumes | trim | nindent 8 }}
{{- else if not .Values.engine.enabled }}
{{- fail "a sidecar needs engine.enabled: for engines of your own, set node.mode=daemonset" }}
{{- end }}
