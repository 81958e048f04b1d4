{{- /* After `helm upgrade --reuse-values` from a chart without this job, the key is missing. */ -}}
{{- $backup := default dict .Values.backup }}
{{- if $backup.enabled }}
{{- if not $backup.url }}
{{- fail "backup is enabled without a place to keep the files; set backup.url" }}
{{- end }}
{{- $context := merge (dict "role" "backup") . }}
apiVersion: batch/v1
kind: CronJob
{{ include "scrollgate.metadata" $context }}
spec:
  schedule: {{ default "47 2 * * *" $backup.schedule | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      # A job that hangs must not keep the next day's from starting.
      activeDeadlineSeconds: 72000
      template:
        metadata:
          labels: {{- include "scrollgate.labels" $context | nindent 12 }}
        spec:
          restartPolicy: Never
          serviceAccountName: {{ default (include "scrollgate.name" .) .Values.serviceAccount.name }}
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: {{- toYaml .Values.podSecurityContext | nindent 12 }}
          {{- with .Values.image.pullSecrets }}
          imagePullSecrets: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- range $key, $value := pick .Values.gateway "nodeSelector" "tolerations" }}
          {{- if $value }}{{ dict $key $value | toYaml | nindent 10 }}{{ end }}
          {{- end }}
          containers:
            - name: scrollgate
              image: {{ printf "%s:%s" .Values.image.repository (default .Chart.AppVersion .Values.image.tag) | quote }}
              imagePullPolicy: {{ .Values.image.pullPolicy }}
              args:
                - export
                - {{ printf "%s/" (trimSuffix "/" $backup.url) | quote }}
                - --url=http://{{ include "scrollgate.name" . }}-gateway:8081
              env:
                - {name: TMPDIR, value: /var/lib/scrollgate}
                {{- range $name, $value := $backup.env }}
                - {name: {{ $name }}, value: {{ quote $value }}}
                {{- end }}
                - name: SCROLLGATE_ADMIN_TOKEN
                  valueFrom:
                    secretKeyRef: {name: {{ quote .Values.auth.existingSecret }}, key: {{ quote .Values.auth.adminTokenKey }}}
              {{- with $backup.existingSecret }}
              envFrom:
                - secretRef: {name: {{ quote . }}}
              {{- end }}
              resources: {{- toYaml (default dict $backup.resources) | nindent 16 }}
              securityContext: {{- toYaml .Values.securityContext | nindent 16 }}
              volumeMounts:
                - {name: scratch, mountPath: /var/lib/scrollgate}
          volumes:
            - name: scratch
              emptyDir: { {{- with $backup.scratchSize }}sizeLimit: {{ quote . }}{{ end -}} }
{{- end }}
