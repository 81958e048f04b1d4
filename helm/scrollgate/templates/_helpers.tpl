{{/*
The name that every resource's name starts with. It is cut to 40 characters, so that a role's suffix and a
StatefulSet's revision hash still fit into Kubernetes' limit of 63.
*/}}
{{- define "scrollgate.name" -}}
{{- $name := ternary .Release.Name (printf "%s-scrollgate" .Release.Name) (contains "scrollgate" .Release.Name) -}}
{{- default $name .Values.fullnameOverride | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{/* The selector labels. If the context has `role` or `shard`, they select only the pods of that role or shard. */}}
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

{{/*
A resource's metadata. The argument is the root context, optionally merged with `role`, `shard`, `suffix`,
`labels` and `annotations`.
*/}}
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

{{/*
The contents of scrollgate.toml. toToml would write integers as floats, so only strings and booleans are passed
to it. Numeric settings are environment variables (see _pod.tpl), and sources are written by scrollgate.inline.
*/}}
{{- define "scrollgate.config" -}}
{{- $kafka := .Values.kafka -}}
{{- $transport := ternary "SSL" "PLAINTEXT" $kafka.tls.enabled -}}
{{- $properties := dict "security.protocol" $transport -}}
{{- if $kafka.sasl.mechanism -}}
{{- $_ := set $properties "security.protocol" (printf "SASL_%s" $transport) -}}
{{- $_ := set $properties "sasl.mechanism" $kafka.sasl.mechanism -}}
{{- $secret := printf "file:/etc/scrollgate/sasl/%s" $kafka.sasl.passwordKey -}}
{{- if eq $kafka.sasl.mechanism "OAUTHBEARER" -}}
{{- $oidc := $kafka.sasl.oidc -}}
{{- $extensions := list -}}
{{- range $name, $value := $oidc.extensions -}}
{{- $extensions = append $extensions (printf "%s=%s" $name (replace "," "\\," $value)) -}}
{{- end -}}
{{- range $name, $value := dict "method" "oidc" "token.endpoint.url" $oidc.tokenEndpointUrl "client.id" $oidc.clientId "client.secret" $secret "scope" $oidc.scope "extensions" (join "," $extensions) -}}
{{- if $value }}{{ $_ := set $properties (printf "sasl.oauthbearer.%s" $name) $value }}{{ end -}}
{{- end -}}
{{- if $oidc.caSecret }}{{ $_ := set $properties "https.ca.location" "/etc/scrollgate/oidc-ca/ca.crt" }}{{ end -}}
{{- else if eq $kafka.sasl.mechanism "AWS_MSK_IAM" -}}
{{- with $kafka.sasl.awsRegion }}{{ $_ := set $properties "sasl.aws.region" . }}{{ end -}}
{{- else -}}
{{- $_ := set $properties "sasl.username" $kafka.sasl.username -}}
{{- $_ := set $properties "sasl.password" $secret -}}
{{- end -}}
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
{{- with .Values.portal }}{{ $_ := set $config "portal" . }}{{ end -}}
{{- $operators := dict -}}
{{- range $name, $operator := .Values.auth.operators -}}
{{- $_ := set $operators $name (dict "role" $operator.role "token_env" (include "scrollgate.tokenVariable" $name)) -}}
{{- end -}}
{{- with $operators }}{{ $_ := set $config "operators" . }}{{ end -}}
{{- /* A schema is passed as JSON text, because toToml cannot write null, and turns integers into floats. */ -}}
{{- $_ := set $config "collections" (deepCopy $config.collections) -}}
{{- range $config.collections -}}
{{- if kindIs "map" .schema }}{{ $_ := set . "schema" (toJson .schema) }}{{ end -}}
{{- end -}}
{{- toToml $config -}}
{{- with .Values.sources }}
[sources]
{{- range $name, $source := . }}
{{ toJson $name }} = {{ include "scrollgate.inline" $source }}
{{- end }}
{{- end -}}
{{- end }}

{{/* The variable with an operator's token. The argument is its name, which may not be valid in a variable's name. */}}
{{- define "scrollgate.tokenVariable" -}}
OPERATOR_TOKEN_{{ sha256sum . | trunc 12 | upper }}
{{- end }}

{{/* The URL at which tenants reach the gateways, or an empty string if it is not known. */}}
{{- define "scrollgate.publicUrl" -}}
{{- with .Values -}}
{{- if .publicUrl -}}
{{ .publicUrl }}
{{- else if .ingress.enabled -}}
{{ ternary "http" "https" (empty .ingress.tlsSecret) }}://{{ .ingress.host }}
{{- else if and .httpRoute.enabled .httpRoute.hostnames -}}
https://{{ first .httpRoute.hostnames }}
{{- end -}}
{{- end -}}
{{- end }}

{{/* Formats a value as inline TOML. Unlike toToml, it writes integers as integers. */}}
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

{{/* The name of the Service that receives webhooks, or an empty string if no source receives webhooks. */}}
{{- define "scrollgate.webhooks" -}}
{{- $kinds := list -}}
{{- range .Values.sources }}{{ $kinds = append $kinds .kind }}{{ end -}}
{{- if or (has "shim" $kinds) (has "stripe" $kinds) }}{{ include "scrollgate.name" . }}-webhooks{{ end -}}
{{- end }}
