{{- if .Values.daemonSet.enabled }}
{{- $tail := .Values.daemonSet }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "rankwatch.metadata" (list . "tail") | nindent 2 }}
spec:
  updateStrategy:
    # No surge: two producers on a node would share one state folder.
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}
  selector:
    matchLabels:
      {{- include "rankwatch.selectorLabels" (list . "tail") | nindent 6 }}
  template:
    metadata:
      {{- include "rankwatch.podMetadata" (list . $tail "tail") | nindent 6 }}
    spec:
      # Root, since the logs and the host folders belong to it.
      {{- include "rankwatch.podDefaults" (list . 0) | nindent 6 }}
      {{- include "rankwatch.scheduling" (list . $tail "tail") | trim | nindent 6 }}
      containers:
        - name: rankwatch-tail
          args: [tail, --per-pod, {{ if $tail.traceDir }}/traces, {{ end }}{{ if $tail.logDir }}/var/log/pods, {{ end }}--state-dir, /state]
          {{- include "rankwatch.container" (list . $tail .Values.sidecar.image) | nindent 10 }}
          env:
            - name: RANKWATCH_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            {{- with $tail.scrape }}
            - {name: RANKWATCH_SCRAPE, value: {{ join " " . | quote }}}
            {{- end }}
            {{- if $tail.kernelLog }}
            - {name: RANKWATCH_KERNEL_LOG, value: /dev/kmsg}
            {{- end }}
            {{- if $tail.ports }}
            - {name: RANKWATCH_PORTS, value: /host/sys/class/infiniband}
            {{- end }}
            {{- $secret := $tail.existingSecret | default .Values.kafka.existingSecret }}
            {{- include "rankwatch.kafkaSecrets" (list . $secret) | trim | nindent 12 }}
            {{- include "rankwatch.signingSecret" . | trim | nindent 12 }}
            {{- with $tail.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          volumeMounts:
            {{- if $tail.traceDir }}
            - {name: traces, mountPath: /traces, readOnly: true}
            {{- end }}
            {{- if $tail.ports }}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            {{- end }}
            {{- if $tail.logDir }}
            - {name: logs, mountPath: /var/log/pods, readOnly: true}
            {{- end }}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            {{- with $tail.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- with $tail.traceDir }}
        - name: traces
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $tail.ports }}
        - name: sys
          hostPath: {path: /sys, type: Directory}
        {{- end }}
        {{- with $tail.logDir }}
        - name: logs
          hostPath: {path: {{ quote . }}, type: Directory}
        {{- end }}
        - name: state
          hostPath: {path: {{ printf "%s/%s" $tail.stateDir .Values.prefix | quote }}, type: DirectoryOrCreate}
        - {name: tmp, emptyDir: {}}
        {{- with $tail.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
