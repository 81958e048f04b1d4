{{- /* This template renders nothing. It makes rendering fail if the values are a combination that cannot work. */ -}}
{{- with .Values -}}
{{- $sasl := .kafka.sasl -}}
{{- /* After `helm upgrade --reuse-values` from a chart without OIDC, this key is missing. */ -}}
{{- $oidc := default dict $sasl.oidc -}}
{{- $snapshots := default dict .snapshots -}}
{{- $isOidc := eq $sasl.mechanism "OAUTHBEARER" -}}
{{- $isIam := eq $sasl.mechanism "AWS_MSK_IAM" -}}
{{- if not .kafka.bootstrapServers -}}
{{- fail "kafka.bootstrapServers is required; set it to Kafka's bootstrap servers, such as kafka:9092" -}}
{{- else if not .auth.existingSecret -}}
{{- fail "auth.existingSecret is required; set it to the name of a Secret that has the key admin-token" -}}
{{- else if and (or .kafka.tls.caSecret .kafka.tls.clientSecret) (not .kafka.tls.enabled) -}}
{{- fail "kafka.tls names a Secret, but TLS is disabled; set kafka.tls.enabled to true" -}}
{{- else if and $isOidc (or $sasl.username (not (all $oidc.tokenEndpointUrl $oidc.clientId $sasl.existingSecret))) -}}
{{- fail "OAUTHBEARER needs kafka.sasl.oidc.tokenEndpointUrl, oidc.clientId and existingSecret, and no username" -}}
{{- else if and $isIam (or $sasl.username $sasl.existingSecret (not .kafka.tls.enabled)) -}}
{{- fail "AWS_MSK_IAM needs kafka.tls.enabled, and no kafka.sasl.username or existingSecret" -}}
{{- else if or (and (compact (values $oidc)) (not $isOidc)) (and $sasl.awsRegion (not $isIam)) -}}
{{- fail "kafka.sasl.oidc is only for the mechanism OAUTHBEARER, and kafka.sasl.awsRegion only for AWS_MSK_IAM" -}}
{{- else if not (or $isOidc $isIam (has (len (compact (list $sasl.mechanism $sasl.username $sasl.existingSecret))) (list 0 3))) -}}
{{- fail "kafka.sasl is incomplete; set mechanism, username and existingSecret together, or none of them" -}}
{{- else if and .auth.jwt (not (all .auth.jwt.jwks_url .auth.jwt.issuer .auth.jwt.audience .auth.jwt.tenant_claim)) -}}
{{- fail "auth.jwt is incomplete; set jwks_url, issuer, audience and tenant_claim" -}}
{{- else if lt (int .terminationGracePeriodSeconds) (add .preStopSeconds 25) -}}
{{- fail "terminationGracePeriodSeconds must be at least preStopSeconds plus 25, or a pod can be killed during the drain of its requests" -}}
{{- else if or .ingest.shards (gt (int .gateway.shards) (int .kafka.lanes)) -}}
{{- fail "shards can only be set under gateway, and gateway.shards must not be greater than kafka.lanes" -}}
{{- else if and (compact (values $snapshots)) (not $snapshots.url) -}}
{{- fail "snapshots has settings, but no place to keep them; set snapshots.url" -}}
{{- else if and .ingress.enabled (not .ingress.host) -}}
{{- fail "ingress is enabled without a host name; set ingress.host" -}}
{{- else if and .httpRoute.enabled (not .httpRoute.parentRefs) -}}
{{- fail "httpRoute is enabled without a Gateway to attach to; set httpRoute.parentRefs" -}}
{{- end -}}
{{- range $role, $values := pick . "ingest" "gateway" -}}
{{- if and $values.autoscaling.enabled (not (dig "requests" "cpu" "" (default dict $values.resources))) -}}
{{- fail (printf "%s.autoscaling scales by CPU utilisation, which needs a CPU request; set %s.resources.requests.cpu" $role $role) -}}
{{- else if gt (int $values.autoscaling.minReplicas) (int $values.autoscaling.maxReplicas) -}}
{{- fail (printf "%s.autoscaling.minReplicas must not be greater than maxReplicas" $role) -}}
{{- end -}}
{{- end -}}
{{- end -}}
