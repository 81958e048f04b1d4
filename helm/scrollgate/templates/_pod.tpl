{{/* The pod template of a worker or a gateway. The argument is the root context, merged with `role` and `shard`. */}}
{{- define "scrollgate.pod" -}}
{{- $own := get .Values .role -}}
{{- $kafka := .Values.kafka -}}
{{- /* After `helm upgrade --reuse-values` from a chart without snapshots, the key is missing. */ -}}
{{- $snapshots := default dict .Values.snapshots -}}
{{- $backup := default dict .Values.backup -}}
{{- $secrets := dict "ca" $kafka.tls.caSecret "client" $kafka.tls.clientSecret "sasl" $kafka.sasl.existingSecret "oidc-ca" (dig "oidc" "caSecret" "" $kafka.sasl) -}}
metadata:
  labels:
    {{- include "scrollgate.labels" . | nindent 4 }}
    {{- with $own.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    checksum/config: {{ include "scrollgate.config" . | sha256sum }}
    {{- with $own.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  serviceAccountName: {{ default (include "scrollgate.name" .) .Values.serviceAccount.name }}
  automountServiceAccountToken: false
  # With service links, a Service named scrollgate would add SCROLLGATE_* variables that look like settings.
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
  securityContext: {{- toYaml .Values.podSecurityContext | nindent 4 }}
  {{- with .Values.image.pullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $key, $value := pick $own "nodeSelector" "affinity" "tolerations" "priorityClassName" "topologySpreadConstraints" }}
  {{- if $value }}{{ dict $key $value | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  {{- if not $own.topologySpreadConstraints }}
  topologySpreadConstraints:
    {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
    - topologyKey: {{ . }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "scrollgate.selector" $ | nindent 10 }}
    {{- end }}
  {{- end }}
  containers:
    - name: scrollgate
      image: {{ printf "%s:%s" .Values.image.repository (default .Chart.AppVersion .Values.image.tag) | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args:
        - serve
        - --roles={{ .role }}
        - --listen=0.0.0.0:8080
        - --private-listen=0.0.0.0:8081
        - --data-dir=/var/lib/scrollgate
        - --config=/etc/scrollgate/config/scrollgate.toml
      env:
        {{- $variables := dict
          "SCROLLGATE_KAFKA" (join "," $kafka.bootstrapServers)
          "SCROLLGATE_TOPIC_PREFIX" $kafka.topicPrefix
          "SCROLLGATE_LANES" (toJson $kafka.lanes)
          "SCROLLGATE_TENANT_REQUESTS_PER_SECOND" (toJson .Values.quotas.requestsPerSecond)
          "SCROLLGATE_TENANT_STREAMS" (toJson .Values.quotas.streams)
          "SCROLLGATE_STANDBY_DELAY" .Values.standbyDelay
          "SCROLLGATE_CONSUMER_RETENTION" .Values.consumerRetention
          "SCROLLGATE_PUBLIC_URL" (include "scrollgate.publicUrl" .)
          "SCROLLGATE_EVENT_RETENTION" .Values.eventRetention
          "SCROLLGATE_AWAIT_IMPORT" .Values.awaitImport
          "SCROLLGATE_BACKUP_MAX_AGE" (and $backup.enabled (default "30h" $backup.maxAge))
          "SCROLLGATE_CORS_ORIGINS" (join "," .Values.corsOrigins)
          "SCROLLGATE_HINTS_ALLOW_NETWORKS" (join "," .Values.hintsAllowNetworks)
          "SCROLLGATE_LOG" .Values.log.filter
          "SCROLLGATE_LOG_FORMAT" .Values.log.format }}
        {{- if .shard }}
        {{- $urls := list }}
        {{- range until (int $own.shards) }}
        {{- $urls = append $urls (printf "http://%s-gateway-%d:8081" (include "scrollgate.name" $) .) }}
        {{- end }}
        {{- $variables = merge $variables (dict "SCROLLGATE_SHARD" .shard "SCROLLGATE_SHARDS" (join "," $urls)) }}
        {{- end }}
        {{- if $snapshots.url }}
        {{- $variables = merge $variables (default dict $snapshots.env) (dict
          "SCROLLGATE_SNAPSHOTS" $snapshots.url
          "SCROLLGATE_SNAPSHOT_INTERVAL" $snapshots.interval
          "SCROLLGATE_SNAPSHOT_RETENTION" $snapshots.retention) }}
        {{- end }}
        {{- if .Values.tracing.endpoint }}
        {{- $variables = merge $variables (dict
          "OTEL_EXPORTER_OTLP_ENDPOINT" .Values.tracing.endpoint
          "OTEL_SERVICE_NAME" (printf "scrollgate-%s" .role)
          "OTEL_TRACES_SAMPLER" "parentbased_traceidratio"
          "OTEL_TRACES_SAMPLER_ARG" (toJson .Values.tracing.sampleRatio)) }}
        {{- end }}
        {{- range $name, $value := $variables }}
        {{- if $value }}
        - {name: {{ $name }}, value: {{ quote $value }}}
        {{- end }}
        {{- end }}
        - name: SCROLLGATE_ADMIN_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ quote .Values.auth.existingSecret }}, key: {{ quote .Values.auth.adminTokenKey }}}
        - name: SCROLLGATE_INGEST_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ quote .Values.auth.existingSecret }}, key: {{ quote .Values.auth.ingestTokenKey }}, optional: true}
        {{- range $name, $operator := .Values.auth.operators }}
        - name: {{ include "scrollgate.tokenVariable" $name }}
          valueFrom:
            secretKeyRef: {name: {{ quote $.Values.auth.existingSecret }}, key: {{ quote $operator.tokenKey }}}
        {{- end }}
        {{- with $own.extraEnv }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with $snapshots.existingSecret }}
      envFrom:
        - secretRef: {name: {{ quote . }}}
      {{- end }}
      ports:
        - {name: public, containerPort: 8080}
        - {name: private, containerPort: 8081}
      # No startup probe is needed. /healthz succeeds as soon as the process starts, so a pod that takes a long
      # time to rebuild its cache is not ready, but is not killed.
      livenessProbe:
        httpGet: {path: /healthz, port: private}
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        {{- if .Values.awaitImport }}
        # The import, and the shards' requests to each other, need Services with ready pods.
        httpGet: {path: "/readyz?ignore_import=true", port: private}
        {{- else }}
        httpGet: {path: /readyz, port: private}
        {{- end }}
        periodSeconds: 3
        timeoutSeconds: 2
      lifecycle:
        preStop:
          sleep: {seconds: {{ int .Values.preStopSeconds }}}
      resources: {{- toYaml $own.resources | nindent 8 }}
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
      volumeMounts:
        - {name: cache, mountPath: /var/lib/scrollgate}
        - {name: config, mountPath: /etc/scrollgate/config, readOnly: true}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - {name: kafka-{{ $name }}, mountPath: /etc/scrollgate/{{ $name }}, readOnly: true}
        {{- end }}
        {{- end }}
        {{- with $own.extraVolumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: config
      configMap: {name: {{ include "scrollgate.name" . }}}
    {{- if not $own.cache.persistent }}
    - name: cache
      emptyDir: { {{- with $own.cache.size }}sizeLimit: {{ quote . }}{{ end -}} }
    {{- end }}
    {{- range $name, $secret := $secrets }}
    {{- if $secret }}
    - name: kafka-{{ $name }}
      secret: {secretName: {{ quote $secret }}}
    {{- end }}
    {{- end }}
    {{- with $own.extraVolumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
