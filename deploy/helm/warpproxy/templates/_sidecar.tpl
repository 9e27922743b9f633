{{/* The container. It has no probes, since a failing one would make the whole pod unready. */}}
{{- define "warpproxy.container" -}}
name: warpproxy
image: {{ printf "%s:%s" (required "set image.repository to where you pushed the image" .Values.image.repository) (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [python3, -IS, /opt/warpproxy/supervise.py]
args: [run, --sidecar]
lifecycle:
  postStart:
    exec:
      command: [python3, -IS, /opt/warpproxy/supervise.py, --wait]
env:
  {{- $env := dict "WARPPROXY_LOG_FORMAT" "json" "STATE_DIRECTORY" "/var/lib/warpproxy" }}
  {{- $_ := set $env "WARPPROXY_ADMIN" (printf "%s:%d" (ternary .Values.metrics.host "127.0.0.1" .Values.metrics.public) (int .Values.metrics.port)) }}
  {{- $_ := set $env "WARPPROXY_ADMIN_TOKEN_FILE" "/var/lib/warpproxy/token" }}
  {{- $_ := set $env "WARPPROXY_ADMIN_PUBLIC_METRICS" (toString .Values.metrics.public) }}
  {{- range $name, $value := mergeOverwrite $env .Values.env }}
  - {name: {{ $name }}, value: {{ toJson $value }}}
  {{- end }}
{{- if .Values.metrics.public }}
ports:
  - {name: warp-metrics, containerPort: {{ int .Values.metrics.port }}}
{{- end }}
resources: {{ toJson .Values.resources }}
securityContext:
  # A runtime gives added capabilities to root alone.
  runAsUser: 0
  runAsNonRoot: false
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  seccompProfile: {{ toJson .Values.seccompProfile }}
  capabilities:
    drop: [ALL]
    add: [NET_ADMIN, NET_RAW, BPF, PERFMON]
volumeMounts:
  - {name: warpproxy-state, mountPath: /var/lib/warpproxy}
{{- end }}

{{/* A value as a CEL literal. CEL wants one type in a list or a map, so each member is a dyn. */}}
{{- define "warpproxy.cel" -}}
{{- if kindIs "map" . -}}
{ {{- range $key, $value := . }}{{ toJson $key }}: dyn({{ include "warpproxy.cel" $value }}), {{ end -}} }
{{- else if kindIs "slice" . -}}
[ {{- range . }}dyn({{ include "warpproxy.cel" . }}), {{ end -}} ]
{{- else -}}
{{ toJson . }}
{{- end -}}
{{- end }}

{{- define "warpproxy.admissionApi" -}}
{{- if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" -}}
admissionregistration.k8s.io/v1
{{- else if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy" -}}
admissionregistration.k8s.io/v1beta1
{{- else -}}
{{ fail "this cluster does not serve MutatingAdmissionPolicy: turn it on (docs/kubernetes.md), or copy the sidecar from deploy/kubernetes/sidecar.yaml. With `helm template`, add --api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" }}
{{- end -}}
{{- end }}
