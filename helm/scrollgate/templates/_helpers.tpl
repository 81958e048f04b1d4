{{/* Short enough for a role's suffix, and for a StatefulSet's revision hash after that. */}}
{{- define "scrollgate.name" -}}
{{- $name := ternary .Release.Name (printf "%s-scrollgate" .Release.Name) (contains "scrollgate" .Release.Name) -}}
{{- default $name .Values.fullnameOverride | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{- define "scrollgate.selector" -}}
app.kubernetes.io/name: scrollgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- with .role }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- with .shard }}
scrollgate/shard: {{ quote . }}
{{- end }}
{{- end }}

{{- define "scrollgate.labels" -}}
{{ include "scrollgate.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the context, and may have `role`, `shard`, `suffix`, `labels` and `annotations` added to it. */}}
{{- define "scrollgate.metadata" -}}
metadata:
  name: {{ include "scrollgate.name" . }}{{ with default .role .suffix }}-{{ . }}{{ end }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "scrollgate.labels" . | nindent 4 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* Only text and booleans go in here, because toToml would write integers as floats. */}}
{{- define "scrollgate.config" -}}
{{- $kafka := .Values.kafka -}}
{{- $transport := ternary "SSL" "PLAINTEXT" $kafka.tls.enabled -}}
{{- $properties := dict "security.protocol" $transport -}}
{{- if $kafka.sasl.mechanism -}}
{{- $_ := set $properties "security.protocol" (printf "SASL_%s" $transport) -}}
{{- $_ := set $properties "sasl.mechanism" $kafka.sasl.mechanism -}}
{{- $_ := set $properties "sasl.username" $kafka.sasl.username -}}
{{- $_ := set $properties "sasl.password" (printf "file:/etc/scrollgate/sasl/%s" $kafka.sasl.passwordKey) -}}
{{- end -}}
{{- if $kafka.tls.caSecret -}}
{{- $_ := set $properties "ssl.ca.location" "/etc/scrollgate/ca/ca.crt" -}}
{{- end -}}
{{- if $kafka.tls.clientSecret -}}
{{- $_ := set $properties "ssl.certificate.location" "/etc/scrollgate/client/tls.crt" -}}
{{- $_ := set $properties "ssl.key.location" "/etc/scrollgate/client/tls.key" -}}
{{- end -}}
{{- $config := dict "collections" .Values.collections "auth" dict "kafka_properties" $properties "topic_settings" dict -}}
{{- range $table, $given := dict "kafka_properties" $kafka.properties "topic_settings" $kafka.topicSettings -}}
{{- range $key, $value := $given -}}
{{- $_ := set (get $config $table) $key (ternary $value (toJson $value) (kindIs "string" $value)) -}}
{{- end -}}
{{- end -}}
{{- range $kind, $settings := pick .Values.auth "jwt" "forward" -}}
{{- if $settings }}{{ $_ := set $config.auth $kind $settings }}{{ end -}}
{{- end -}}
{{- toToml $config -}}
{{- with .Values.sources }}
[sources]
{{- range $name, $source := . }}
{{ toJson $name }} = {{ include "scrollgate.inline" $source }}
{{- end }}
{{- end -}}
{{- end }}

{{/* Any value as inline TOML, with its integers kept. */}}
{{- define "scrollgate.inline" -}}
{{- if kindIs "map" . -}}
{{- $members := list -}}
{{- range $key, $value := . -}}
{{- $members = append $members (printf "%s = %s" (toJson $key) (include "scrollgate.inline" $value)) -}}
{{- end -}}
{ {{ join ", " $members }} }
{{- else -}}
{{- toJson . -}}
{{- end -}}
{{- end }}

{{/* The name of the Service for webhooks, or nothing if no source takes any. */}}
{{- define "scrollgate.webhooks" -}}
{{- $kinds := list -}}
{{- range .Values.sources }}{{ $kinds = append $kinds .kind }}{{ end -}}
{{- if or (has "shim" $kinds) (has "stripe" $kinds) }}{{ include "scrollgate.name" . }}-webhooks{{ end -}}
{{- end }}
