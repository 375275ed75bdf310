{{- if include "rankwatch.actionKinds" . }}
{{- $actions := .Values.actions }}
{{- $account := printf "%s-worker" (include "rankwatch.fullname" .) }}
{{- /* A ClusterRole has no namespace, so its name holds that of the release. */}}
{{- $name := printf "%s:%s:actions" .Release.Namespace (include "rankwatch.fullname" .) }}

{{- $onPods := list (list "get" "pods") }}
{{- $onNodes := list }}
{{- if or $actions.condition $actions.cordon }}{{ $onNodes = list (list "get" "nodes") }}{{ end }}
{{- if not $actions.dryRun }}
{{- if $actions.event }}{{ $onPods = append $onPods (list "create" "events") }}{{ end }}
{{- if $actions.evict }}{{ $onPods = append $onPods (list "create" "pods/eviction") }}{{ end }}
{{- if $actions.condition }}{{ $onNodes = append $onNodes (list "patch" "nodes/status") }}{{ end }}
{{- if $actions.cordon }}{{ $onNodes = append $onNodes (list "patch" "nodes") }}{{ end }}
{{- end }}

{{- /* Rights by namespace. The empty one stands for the whole cluster. */}}
{{- $grants := dict "" (empty $actions.namespaces | ternary (concat $onPods $onNodes) $onNodes) }}
{{- range $actions.namespaces }}{{ $_ := set $grants . $onPods }}{{ end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rankwatch.metadata" (list . "worker") | nindent 2 }}
automountServiceAccountToken: false
{{- range $namespace, $rights := $grants }}
{{- if $rights }}
{{- $role := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $metadata := dict "name" $name "labels" (include "rankwatch.labels" (list $ "worker") | fromYaml) }}
{{- with $namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- range $rights }}
  - {apiGroups: [""], resources: [{{ last . }}], verbs: [{{ first . }}]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role }}, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}
