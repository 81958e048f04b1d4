{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "scrollgate.metadata" (merge (pick .Values.serviceMonitor "labels") .) }}
spec:
  selector:
    matchLabels: {{- include "scrollgate.selector" . | nindent 6 }}
  endpoints:
    - {port: private, interval: {{ quote .Values.serviceMonitor.interval }}}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "scrollgate.metadata" (merge (pick .Values.prometheusRule "labels") .) }}
spec: {{- .Files.Get "files/alerts.yaml" | replace "docs/runbook.md" .Values.prometheusRule.runbookUrl | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "scrollgate.metadata" (merge (dict "suffix" "dashboard" "labels" .Values.dashboard.labels) .) }}
data:
  scrollgate.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
