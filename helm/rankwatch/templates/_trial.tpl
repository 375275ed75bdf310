{{/* A StatefulSet's spec, but for its template. Takes (list $ VALUES COMPONENT). */}}
{{- define "rankwatch.trialSpec" -}}
{{- $root := first . -}}
replicas: 1
serviceName: {{ include "rankwatch.fullname" $root }}-{{ last . }}
selector:
  matchLabels:
    {{- include "rankwatch.selectorLabels" (list $root (last .)) | nindent 4 }}
{{- if $root.Values.trial.persistence.enabled }}
persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Retain}
volumeClaimTemplates:
  - metadata: {name: data}
    spec:
      accessModes: [ReadWriteOnce]
      {{- with $root.Values.trial.persistence.storageClass }}
      storageClassName: {{ quote . }}
      {{- end }}
      resources:
        requests: {storage: {{ (index . 1).size | quote }}}
{{- end }}
{{- end }}

{{/* Takes (list $ PORT COMPONENT). */}}
{{- define "rankwatch.trialService" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "rankwatch.metadata" (list (first .) (last .)) | nindent 2 }}
spec:
  selector:
    {{- include "rankwatch.selectorLabels" (list (first .) (last .)) | nindent 4 }}
  ports:
    - {name: {{ last . }}, port: {{ index . 1 }}, targetPort: {{ last . }}}
{{- end }}
