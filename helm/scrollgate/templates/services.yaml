apiVersion: v1
kind: Service
{{ include "scrollgate.metadata" (merge (dict "suffix" "public" "annotations" .Values.service.annotations) .) }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "scrollgate.selector" (merge (dict "role" "gateway") .) | nindent 4 }}
  ports:
    - {name: public, port: 8080, targetPort: public, appProtocol: http}
{{- if include "scrollgate.webhooks" . }}
---
apiVersion: v1
kind: Service
{{ include "scrollgate.metadata" (merge (dict "suffix" "webhooks") .) }}
spec:
  selector: {{- include "scrollgate.selector" (merge (dict "role" "ingest") .) | nindent 4 }}
  ports:
    - {name: public, port: 8080, targetPort: public, appProtocol: http}
{{- end }}
{{- range $role := list "ingest" "gateway" }}
{{- $context := merge (dict "role" $role) $ }}
---
apiVersion: v1
kind: Service
{{ include "scrollgate.metadata" $context }}
spec:
  selector: {{- include "scrollgate.selector" $context | nindent 4 }}
  ports:
    - {name: private, port: 8081, targetPort: private, appProtocol: http}
{{- end }}
