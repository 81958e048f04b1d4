apiVersion: v1
kind: ConfigMap
{{ include "scrollgate.metadata" . }}
data:
  scrollgate.toml: | {{- include "scrollgate.config" . | nindent 4 }}
{{- if not .Values.serviceAccount.name }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "scrollgate.metadata" (merge (pick .Values.serviceAccount "annotations") .) }}
automountServiceAccountToken: false
{{- end }}
