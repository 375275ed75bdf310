{{- /*
A mutating webhook built before Kubernetes 1.28 drops `restartPolicy` from init containers. The
sidecar would then have to end before training starts, which it never does. Validation comes after
every mutation, so this refuses such a pod, with the reason.
*/}}
{{- $served := or (.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy") (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- if and $served (or .Values.injection.enabled .Values.injection.guard) }}
{{- $name := printf "%s.%s" (include "rankwatch.fullname" .) .Release.Namespace }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "rankwatch.labels" (list . "injection") | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    objectSelector:
      matchLabels:
        rankwatch.io/inject: "true"
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  validations:
    - expression: >-
        object.spec.?initContainers.orValue([]).all(c, c.name != 'rankwatch'
          || !('--sidecar' in c.?args.orValue([])) || c.?restartPolicy.orValue('') == 'Always')
      message: >-
        rankwatch's sidecar has lost its restartPolicy, and would block training for ever. An older
        mutating webhook or operator drops that field: upgrade it, or take the label
        rankwatch.io/inject and the sidecar off this pod.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "rankwatch.labels" (list . "injection") | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
