{{- /* After `helm upgrade --reuse-values` from a chart without this job, the key is missing. */ -}}
{{- $scrub := default dict .Values.scrub }}
{{- if $scrub.enabled }}
{{- $context := merge (dict "role" "scrub") . }}
{{- /* The job's pod is derived from a worker's, so that it reaches Kafka in the same way. */}}
{{- $worker := include "scrollgate.pod" (merge (dict "role" "ingest") .) | fromYaml }}
{{- $container := first $worker.spec.containers }}
{{- $_ := set $container "args" (list "scrub" "--config=/etc/scrollgate/config/scrollgate.toml" (printf "--max-age=%s" (default "25d" $scrub.maxAge))) }}
{{- $_ := set $container "resources" (default dict $scrub.resources) }}
{{- $unneeded := list "cache" "SCROLLGATE_ADMIN_TOKEN" "SCROLLGATE_INGEST_TOKEN" }}
{{- range $key, $owner := dict "env" $container "volumeMounts" $container "volumes" $worker.spec }}
{{- $kept := list }}
{{- range get $owner $key }}{{ if not (has .name $unneeded) }}{{ $kept = append $kept . }}{{ end }}{{ end }}
{{- $_ := set $owner $key $kept }}
{{- end }}
{{- $pod := omit $worker.spec "topologySpreadConstraints" }}
{{- with $pod.affinity }}{{ $_ := set $pod "affinity" (pick . "nodeAffinity") }}{{ end }}
{{- $_ := set $pod "containers" (list (omit $container "ports" "livenessProbe" "readinessProbe" "lifecycle")) }}
{{- $_ := set $pod "restartPolicy" "Never" }}
{{- /* This label keeps the pod out of the workers' Service and disruption budget. */}}
{{- $_ := set $worker.metadata.labels "app.kubernetes.io/component" "scrub" }}
apiVersion: batch/v1
kind: CronJob
{{ include "scrollgate.metadata" $context }}
spec:
  schedule: {{ default "17 3 * * *" $scrub.schedule | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      # A job that hangs must not keep the next day's from starting.
      activeDeadlineSeconds: 72000
      template: {{- dict "metadata" $worker.metadata "spec" $pod | toYaml | nindent 8 }}
{{- if .Values.prometheusRule.enabled }}
{{- $series := printf "{namespace=%q,cronjob=\"%s-scrub\"}" .Release.Namespace (include "scrollgate.name" .) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "scrollgate.metadata" (merge (pick .Values.prometheusRule "labels") $context) }}
spec:
  groups:
    - name: scrollgate-scrub
      rules:
        # kube-state-metrics exports these series. The alert also fires if they are missing.
        - alert: ScrollgateScrubOverdue
          expr: >-
            time() - max by (namespace, cronjob)
            (kube_cronjob_status_last_successful_time{{ $series }} or kube_cronjob_created{{ $series }}) > 36 * 3600
            or absent(kube_cronjob_created{{ $series }})
          for: 1h
          labels: {severity: critical, kind: wrong}
          annotations:
            summary: No scrub has succeeded for 36 hours, so erased data may stay in Kafka beyond its deadline.
            runbook_url: {{ printf "%s#scrollgatescruboverdue" .Values.prometheusRule.runbookUrl | quote }}
{{- end }}
{{- end }}
