{{- if .Values.prometheusRule.enabled }}
{{- $rule := .Values.prometheusRule }}
{{- $name := include "rankwatch.fullname" . }}
{{- $namespace := .Release.Namespace }}
{{- $selector := $rule.selector | default (printf "namespace=%q,service=\"%s-api\"" $namespace $name) }}
{{- $labels := merge (deepCopy $rule.alertLabels) (dict "namespace" $namespace "service" (print $name "-api")) }}
{{- $metadata := include "rankwatch.metadata" (list . "alerts") | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- merge $metadata (dict "labels" $rule.labels) | toYaml | nindent 2 }}
spec:
  groups:
    - name: {{ $name }}
      rules:
        - alert: RankwatchNoWorkers
          expr: {{ printf "max(rankwatch_workers{%s}) == 0" $selector | quote }}
          for: {{ $rule.for }}
          labels: {{ toJson $labels }}
          annotations:
            summary: No rankwatch worker is alive, so no training job is watched.
            description: See kubectl -n {{ $namespace }} logs deployment/{{ $name }}-worker.
        - alert: RankwatchKafkaUnreachable
          expr: {{ printf "max(rankwatch_worker_kafka_up{%s}) == 0" $selector | quote }}
          for: {{ $rule.for }}
          labels: {{ toJson $labels }}
          annotations:
            summary: No rankwatch worker hears Kafka, so no training job is watched.
            description: See kubectl -n {{ $namespace }} logs deployment/{{ $name }}-worker.
        - alert: RankwatchVerdictsStalled
          expr: {{ printf "min(rankwatch_worker_flowing{%s}) == 0 unless max(rankwatch_worker_kafka_up{%s}) == 0" $selector $selector | quote }}
          for: {{ $rule.for }}
          labels: {{ toJson $labels }}
          annotations:
            summary: A rankwatch worker lags, or cannot use Kafka or Redis, so alerts are missing or late.
            description: See kubectl -n {{ $namespace }} logs deployment/{{ $name }}-worker.
        - alert: RankwatchPartitionsUnattended
          expr: {{ printf "min(rankwatch_partitions_unattended{%s}) > 0 unless max(rankwatch_workers{%s}) == 0" $selector $selector | quote }}
          for: {{ $rule.for }}
          labels: {{ toJson $labels }}
          annotations:
            summary: Some jobs have no rankwatch worker that can write to Redis, so they are not watched.
            description: See kubectl -n {{ $namespace }} logs deployment/{{ $name }}-worker.
        {{- if include "rankwatch.actionKinds" . }}
        - alert: RankwatchBreakerTripped
          expr: {{ printf "max(rankwatch_action_breaker_tripped{mode=\"real\",%s}) > 0" $selector | quote }}
          labels: {{ toJson $labels }}
          annotations:
            summary: rankwatch marks no node and restarts no job until its breaker is reset.
            description: See kubectl -n {{ $namespace }} exec deployment/{{ $name }}-worker -- rankwatch actions.
        {{- end }}
        - alert: RankwatchMetricsAbsent
          expr: {{ printf "absent(rankwatch_workers{%s})" $selector | quote }}
          for: {{ $rule.for }}
          labels: {{ toJson $labels }}
          annotations:
            summary: The API or the Redis of rankwatch is down, or Prometheus cannot scrape it.
            description: See kubectl -n {{ $namespace }} logs deployment/{{ $name }}-api.
{{- end }}
