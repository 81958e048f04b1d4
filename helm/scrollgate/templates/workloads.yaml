{{- range $role, $own := pick .Values "ingest" "gateway" }}
{{- $shards := int (default 1 $own.shards) }}
{{- range $shard := until $shards }}
{{- $suffix := ternary $role (printf "%s-%d" $role $shard) (eq $shards 1) }}
{{- $context := merge (dict "role" $role "suffix" $suffix "shard" (ternary "" (toString $shard) (eq $shards 1))) $ }}
{{- $kind := ternary "StatefulSet" "Deployment" $own.cache.persistent }}
{{- $name := printf "%s-%s" (include "scrollgate.name" $) $suffix }}
{{- if $context.shard }}
---
apiVersion: v1
kind: Service
{{ include "scrollgate.metadata" $context }}
spec:
  selector: {{- include "scrollgate.selector" $context | nindent 4 }}
  ports:
    - {name: shard, port: 8081, targetPort: private, appProtocol: http}
{{- end }}
---
apiVersion: apps/v1
kind: {{ $kind }}
{{ include "scrollgate.metadata" $context }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "scrollgate.selector" $context | nindent 6 }}
  template: {{- include "scrollgate.pod" $context | nindent 4 }}
  {{- if $own.cache.persistent }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ default "20Gi" $own.cache.size | quote }}}
        {{- with $own.cache.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- else }}
  progressDeadlineSeconds: {{ int $.Values.progressDeadlineSeconds }}
  strategy:
    {{- /* Only two workers store each lane, so workers are replaced one at a time. */}}
    rollingUpdate: {maxUnavailable: 0{{ if eq $context.role "ingest" }}, maxSurge: 1{{ end }}}
  {{- end }}
{{- if $own.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "scrollgate.metadata" $context }}
spec:
  maxUnavailable: {{ toJson $own.podDisruptionBudget.maxUnavailable }}
  # While Kafka is down, no pod is ready. Allow such pods to be evicted, so that they do not block a node drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "scrollgate.selector" $context | nindent 6 }}
{{- end }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "scrollgate.metadata" $context }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: {{ $kind }}, name: {{ $name }}}
  minReplicas: {{ int $own.autoscaling.minReplicas }}
  maxReplicas: {{ int $own.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int $own.autoscaling.targetCPUUtilizationPercentage }}}
  # Wait 15 minutes before scaling down, because a pod that is added again has to rebuild its cache.
  behavior:
    scaleDown: {stabilizationWindowSeconds: 900}
{{- end }}
{{- end }}
{{- end }}
