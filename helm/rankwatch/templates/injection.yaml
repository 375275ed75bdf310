{{- if .Values.injection.enabled }}
{{- $parts := tpl (.Files.Get "files/injected.yaml") . | fromYaml }}
{{- with $parts.Error }}{{ fail (print "files/injected.yaml: " .) }}{{ end }}
{{- /* These objects belong to no namespace, while release names are unique only within one. */}}
{{- $name := printf "%s.%s" (include "rankwatch.fullname" .) .Release.Namespace }}
{{- $version := include "rankwatch.policyVersion" . }}
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "rankwatch.labels" (list . "injection") | nindent 4 }}
spec:
  # A pod without the sidecar is better than no pod.
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    objectSelector:
      matchLabels:
        rankwatch.io/inject: "true"
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: names-are-free
      expression: >-
        !(object.spec.containers + object.spec.?initContainers.orValue([])
          + object.spec.?volumes.orValue([])).exists(x, x.name in ['rankwatch', 'rankwatch-install'])
    - name: folder-is-free
      expression: >-
        !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
          c.?volumeMounts.orValue([]).exists(m, m.mountPath == '/rankwatch'))
    - name: trainer-exists
      expression: >-
        !object.metadata.?annotations[?'rankwatch.io/container'].hasValue()
        || object.spec.containers.exists(c,
          c.name == object.metadata.annotations['rankwatch.io/container'])
    # Kubernetes refuses a pod whose containers request more than its own resources do. It has
    # filled in unstated requests by now. The sums are in thousandths, so that an exact fit counts.
    {{- range $resource, $added := .Values.sidecar.resources }}
    - name: {{ $resource }}-has-room
      expression: >-
        !object.spec.?resources.?requests.?{{ $resource }}.hasValue()
        || ((object.spec.containers + object.spec.?initContainers.orValue([])).map(c,
            string(c.?resources.?requests.?{{ $resource }}.orValue('0'))) + [{{ quote $added }}]
          ).map(text, int(quantity(text).asApproximateFloat() * 1000.0 + 0.5)).sum()
        <= int(quantity(string(object.spec.resources.requests.{{ $resource }})).asApproximateFloat() * 1000.0 + 0.5)
    {{- end }}
  variables:
    - name: notes
      expression: object.metadata.?annotations.orValue({})
    - name: index
      expression: >-
        [0, object.spec.containers.map(c, 'rankwatch.io/container' in variables.notes
          ? c.name == variables.notes['rankwatch.io/container']
          : c.?resources.?limits.orValue({}).exists(key, key.matches('/(gpu|mig-)'))
        ).indexOf(true)].max()
    - name: trainer
      expression: object.spec.containers[variables.index]
    - name: at
      expression: "'/spec/containers/' + string(variables.index)"
    # As the trainer's user, the sidecar can read its files whatever their mode.
    - name: uid
      expression: >-
        [int(variables.trainer.?securityContext.?runAsUser.orValue(0)),
         int(object.spec.?securityContext.?runAsUser.orValue(0)), 65532].filter(uid, uid != 0)[0]
    - name: names
      expression: variables.trainer.?env.orValue([]).map(item, string(item.name))
    - name: pathAt
      expression: variables.names.lastIndexOf('PYTHONPATH')
    - name: pathIsReference
      expression: variables.pathAt >= 0 && has(variables.trainer.env[variables.pathAt].valueFrom)
    # Some shells, such as dash, drop variables that are named like my.var or a-b.
    - name: wraps
      expression: >-
        variables.pathAt < 0 && !('rankwatch.io/pythonpath' in variables.notes)
        && has(variables.trainer.command)
        && variables.names.all(name, name.matches('^[A-Za-z_][A-Za-z0-9_]*$'))
    - name: path
      expression: >-
        variables.pathIsReference ? '$(ORIGINAL_PYTHONPATH)'
        : variables.pathAt >= 0 ? string(variables.trainer.env[variables.pathAt].?value.orValue(''))
        : 'rankwatch.io/pythonpath' in variables.notes ? string(variables.notes['rankwatch.io/pythonpath'])
        : has(variables.trainer.envFrom) ? '$(PYTHONPATH)' : ''
    # Sixteen ranks then fill half of the volume.
    - name: megabytesPerRank
      expression: >-
        [1, int(quantity({{ .Values.sidecar.volumeSizeLimit | quote }}).asApproximateFloat()) / 1048576 / 32].max()
    - name: wanted
      expression: >-
        (variables.wraps ? [] : [dyn({'name': 'PYTHONPATH',
          'value': '/rankwatch/capture' + (variables.path == '' ? '' : ':' + variables.path)})])
        + [dyn({'name': 'RANKWATCH_TRACE_DIR', 'value': '/rankwatch/traces'})]
        + ('RANKWATCH_TRACE_MAX_MB' in variables.names ? []
          : [dyn({'name': 'RANKWATCH_TRACE_MAX_MB', 'value': string(variables.megabytesPerRank)})])
        + (variables.notes[?'rankwatch.io/nccl-log'].orValue('') == 'true'
          ? {{ include "rankwatch.cel" $parts.nccl }} : [])
  mutations:
    # One patch, so that a pod gets all of it or none.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (has(variables.trainer.env) ? [] : [JSONPatch{op: 'add', path: variables.at + '/env', value: []}])
          + variables.wanted.map(item, item.name in variables.names
            ? JSONPatch{op: 'replace', value: item,
                path: variables.at + '/env/' + string(variables.names.lastIndexOf(string(item.name)))}
            : JSONPatch{op: 'add', value: item, path: variables.at + '/env/-'})
          + (variables.pathIsReference ? [JSONPatch{op: 'add',
              path: variables.at + '/env/' + string(variables.pathAt),
              value: {'name': dyn('ORIGINAL_PYTHONPATH'),
                'valueFrom': dyn(variables.trainer.env[variables.pathAt].valueFrom)}}] : [])
          + (variables.wraps ? [JSONPatch{op: 'replace', path: variables.at + '/command',
              value: {{ include "rankwatch.cel" $parts.wrapper }} + variables.trainer.command}] : [])
          + (has(variables.trainer.volumeMounts) ? []
            : [JSONPatch{op: 'add', path: variables.at + '/volumeMounts', value: []}])
          + (has(object.spec.volumes) ? [] : [JSONPatch{op: 'add', path: '/spec/volumes', value: []}])
          + (has(object.spec.initContainers) ? []
            : [JSONPatch{op: 'add', path: '/spec/initContainers', value: []}])
          + [JSONPatch{op: 'add', path: variables.at + '/volumeMounts/-',
              value: {{ include "rankwatch.cel" $parts.mount }}},
            JSONPatch{op: 'add', path: '/spec/volumes/-',
              value: {{ include "rankwatch.cel" $parts.volume }}},
            JSONPatch{op: 'add', path: '/spec/initContainers/-',
              value: {{ include "rankwatch.cel" $parts.installer }}},
            JSONPatch{op: 'add', path: '/spec/initContainers/-',
              value: {{ include "rankwatch.cel" $parts.tailer }}}]
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "rankwatch.labels" (list . "injection") | nindent 4 }}
spec:
  policyName: {{ $name }}
{{- end }}

{{- /* Without a cluster to ask, as in `helm template`, the version of Kubernetes decides. */}}
{{- define "rankwatch.policyVersion" -}}
{{- $served := .Capabilities.APIVersions -}}
{{- $stable := $served.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" -}}
{{- $stable = or $stable (semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version) -}}
{{- $beta := $served.Has "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy" -}}
{{- if and ($served.Has "v1/Pod") (not $stable) (not $beta) -}}
{{- fail "this cluster has no MutatingAdmissionPolicy: set injection.enabled=false and use `rankwatch inject`" -}}
{{- end -}}
admissionregistration.k8s.io/{{ ternary "v1" "v1beta1" $stable }}
{{- end }}

{{- /* A value as a CEL literal. Kubernetes wants the members of a literal to have one type: dyn. */}}
{{- define "rankwatch.cel" -}}
{{- $members := list -}}
{{- if kindIs "map" . -}}
{{- range $key, $value := . -}}
{{- $members = append $members (printf "%q: dyn(%s)" $key (include "rankwatch.cel" $value)) -}}
{{- end -}}
{{ printf "{%s}" (join ", " $members) }}
{{- else if kindIs "slice" . -}}
{{- range . }}{{ $members = append $members (printf "dyn(%s)" (include "rankwatch.cel" .)) }}{{ end -}}
[{{ join ", " $members }}]
{{- else if hasPrefix "cel:" (toString .) -}}
{{ trimPrefix "cel:" . }}
{{- else -}}
{{ toJson . }}
{{- end -}}
{{- end }}
