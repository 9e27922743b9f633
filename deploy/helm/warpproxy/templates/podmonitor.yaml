{{- if and .Values.metrics.public .Values.metrics.podMonitor.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.metrics.podMonitor.labels }}
spec:
  namespaceSelector:
    any: true
  selector:
    matchLabels:
      warpproxy/inject: "true"
  podMetricsEndpoints:
    - port: warp-metrics
      relabelings:
        # The name that the alert rules expect.
        - {targetLabel: job, replacement: warpproxy}
{{- end }}
