{{- /* Renders nothing. It stops combinations that could not work. */ -}}
{{- with .Values -}}
{{- if not .kafka.bootstrapServers -}}
{{- fail "set kafka.bootstrapServers, such as kafka:9092" -}}
{{- else if not .auth.existingSecret -}}
{{- fail "set auth.existingSecret to a Secret with the key admin-token" -}}
{{- else if and (or .kafka.tls.caSecret .kafka.tls.clientSecret) (not .kafka.tls.enabled) -}}
{{- fail "kafka.tls names a Secret, so set kafka.tls.enabled" -}}
{{- else if not (has (len (compact (values (omit .kafka.sasl "passwordKey")))) (list 0 3)) -}}
{{- fail "kafka.sasl needs mechanism, username and existingSecret together" -}}
{{- else if and .auth.jwt (not (all .auth.jwt.jwks_url .auth.jwt.issuer .auth.jwt.audience .auth.jwt.tenant_claim)) -}}
{{- fail "auth.jwt needs jwks_url, issuer, audience and tenant_claim" -}}
{{- else if lt (int .terminationGracePeriodSeconds) (add .preStopSeconds 25) -}}
{{- fail "terminationGracePeriodSeconds must be at least preStopSeconds plus 25, or the drain is cut short" -}}
{{- else if or .ingest.shards (gt (int .gateway.shards) (int .kafka.lanes)) -}}
{{- fail "only gateways have shards, and at most as many as kafka.lanes" -}}
{{- else if and .ingress.enabled (not .ingress.host) -}}
{{- fail "ingress needs ingress.host" -}}
{{- else if and .httpRoute.enabled (not .httpRoute.parentRefs) -}}
{{- fail "httpRoute needs httpRoute.parentRefs" -}}
{{- end -}}
{{- range $role, $values := pick . "ingest" "gateway" -}}
{{- if and $values.autoscaling.enabled (not (dig "requests" "cpu" "" (default dict $values.resources))) -}}
{{- fail (printf "%s.autoscaling needs %s.resources.requests.cpu" $role $role) -}}
{{- else if gt (int $values.autoscaling.minReplicas) (int $values.autoscaling.maxReplicas) -}}
{{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas" $role) -}}
{{- end -}}
{{- end -}}
{{- end -}}
