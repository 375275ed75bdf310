{{- /*
What an injected pod gains; cli/kubernetes/injection.py has the same, and a test compares the two.
A string that starts with "cel:" is an expression of the policy.
*/ -}}
{{- $sidecar := .Values.sidecar -}}
mount: &mount {name: rankwatch, mountPath: /rankwatch}

volume:
  name: rankwatch
  # On disk, passing the limit would evict the pod. In memory, it only makes a write fail.
  emptyDir: {medium: Memory, sizeLimit: {{ $sidecar.volumeSizeLimit | quote }}}

common: &common
  image: {{ include "rankwatch.image" (list . $sidecar.image) | quote }}
  imagePullPolicy: {{ $sidecar.image.pullPolicy }}
  resources:
    requests: &resources
      cpu: {{ $sidecar.resources.cpu | quote }}
      memory: {{ $sidecar.resources.memory | quote }}
    limits: *resources
  securityContext:
    runAsUser: "cel:variables.uid"
    runAsNonRoot: true
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
  volumeMounts: [*mount]

# Ends before the trainer starts, which a sidecar cannot promise without a probe.
installer:
  <<: *common
  name: rankwatch-install
  command:
    - /bin/sh
    - -c
    - mkdir -p -m 1777 /rankwatch/traces; timeout 60 rankwatch run --install /rankwatch/capture; exit 0

tailer:
  <<: *common
  name: rankwatch
  restartPolicy: Always
  command: [rankwatch]
  args: [tail, /rankwatch/traces, --state-dir, /rankwatch/state, --sidecar]
  env:
    - {name: RANKWATCH_KAFKA, value: {{ include "rankwatch.kafkaAddress" . | quote }}}
    - {name: RANKWATCH_PREFIX, value: {{ .Values.prefix | quote }}}
    # Whoever comes first creates the topics.
    - {name: RANKWATCH_PARTITIONS, value: {{ .Values.settings.partitions | default 8 | quote }}}
    {{- with .Values.settings.replication }}
    - {name: RANKWATCH_REPLICATION, value: {{ quote . }}}
    {{- end }}
    {{- if .Values.kafka.tls }}
    - {name: RANKWATCH_KAFKA_TLS, value: "true"}
    {{- end }}
    {{- with .Values.kafka.saslMechanism }}
    - {name: RANKWATCH_KAFKA_SASL, value: {{ quote . }}}
    {{- end }}
    {{- range list
      (list "RANKWATCH_NODE" "spec.nodeName")
      (list "RANKWATCH_POD" "metadata.name")
      (list "RANKWATCH_NAMESPACE" "metadata.namespace")
      (list "RANKWATCH_RAS" "metadata.annotations['rankwatch.io/ras']")
      (list "JOB_BY_ANNOTATION" "metadata.annotations['rankwatch.io/job']")
      (list "JOB_BY_LABEL" "metadata.labels['rankwatch.io/job']")
      (list "JOB_OF_KUBEFLOW" "metadata.labels['training.kubeflow.org/job-name']")
      (list "JOB_OF_JOBSET" "metadata.labels['jobset.sigs.k8s.io/jobset-name']")
      (list "JOB_OF_VOLCANO" "metadata.labels['volcano.sh/job-name']")
      (list "JOB_OF_RAY" "metadata.labels['ray.io/cluster']")
      (list "JOB_OF_BATCH" "metadata.labels['batch.kubernetes.io/job-name']")
      (list "SET_OF_LWS" "metadata.labels['leaderworkerset.sigs.k8s.io/name']")
      (list "GROUP_OF_LWS" "metadata.labels['leaderworkerset.sigs.k8s.io/group-index']")
    }}
    - {name: {{ first . }}, valueFrom: {fieldRef: {fieldPath: {{ last . | quote }}}}}
    {{- end }}
    # The first that is set wins. A JobSet's pods also carry the name of one of its Jobs.
    - name: RANKWATCH_JOB_LABELS
      value: $(JOB_BY_ANNOTATION),$(JOB_BY_LABEL),$(JOB_OF_KUBEFLOW),$(JOB_OF_JOBSET),$(JOB_OF_VOLCANO),$(JOB_OF_RAY),$(JOB_OF_BATCH),$(SET_OF_LWS)-$(GROUP_OF_LWS)
    {{- include "rankwatch.secretEnv" (list "signing_key" "rankwatch-signing" "key" true) | indent 4 }}
    {{- if .Values.kafka.saslMechanism }}
    {{- include "rankwatch.secretEnv" (list "kafka_username" $sidecar.existingSecret "username" true) | indent 4 }}
    {{- include "rankwatch.secretEnv" (list "kafka_password" $sidecar.existingSecret "password" true) | indent 4 }}
    {{- end }}
    {{- if .Values.kafka.tls }}
    {{- include "rankwatch.secretEnv" (list "kafka_ca" $sidecar.existingSecret "ca.crt" true) | indent 4 }}
    {{- end }}

# Goes before the trainer's command. Only a process inside the container sees what the image sets.
wrapper:
  - /bin/sh
  - -c
  - export PYTHONPATH="/rankwatch/capture${PYTHONPATH:+:$PYTHONPATH}"; exec "$@"
  - rankwatch

nccl:
  - {name: NCCL_DEBUG, value: INFO}
  - {name: NCCL_DEBUG_SUBSYS, value: "INIT,COLL,DESTROY"}
  - {name: NCCL_DEBUG_FILE, value: "/rankwatch/traces/nccl.%h.%p.log"}
  - {name: NCCL_DEBUG_TIMESTAMP_LEVELS, value: ALL}
  - {name: NCCL_DEBUG_TIMESTAMP_FORMAT, value: "[%s.%6f] "}
