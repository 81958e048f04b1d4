{{- $public := printf "%s-public" (include "scrollgate.name" .) }}
{{- $webhooks := include "scrollgate.webhooks" . }}
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "scrollgate.metadata" (merge (pick . "annotations") $) }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $public }}, port: {name: public}}
          {{- if $webhooks }}
          - path: /sources
            pathType: Prefix
            backend:
              service: {name: {{ $webhooks }}, port: {name: public}}
          {{- end }}
{{- end }}
{{- end }}
{{- if .Values.httpRoute.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "scrollgate.metadata" . }}
spec:
  {{- pick .Values.httpRoute "parentRefs" "hostnames" | toYaml | nindent 2 }}
  rules:
    - backendRefs:
        - {name: {{ $public }}, port: 8080}
      # Disables the request timeout, because a stream stays open indefinitely.
      timeouts: {request: 0s}
    {{- if $webhooks }}
    - matches: [{path: {type: PathPrefix, value: /sources}}]
      backendRefs:
        - {name: {{ $webhooks }}, port: 8080}
    {{- end }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "scrollgate.metadata" . }}
spec:
  podSelector:
    matchLabels: {{- include "scrollgate.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: public}]
      from: {{ toJson .Values.networkPolicy.publicFrom }}
    - ports: [{port: private}]
      from: {{ default (list (dict "podSelector" dict)) .Values.networkPolicy.privateFrom | toJson }}
    {{- if or (gt (int .Values.gateway.shards) 1) (default dict .Values.backup).enabled }}
    - ports: [{port: private}]
      from:
        - podSelector:
            matchLabels: {{- include "scrollgate.selector" . | nindent 14 }}
    {{- end }}
{{- end }}
