{{/* Every shard's address, in the order that stored models depend on. */}}
{{- define "gradwire.addresses" -}}
{{- range $index := until (int .Values.shards) -}}
{{ if $index }},{{ end }}{{ $.Release.Name }}-{{ $index }}.{{ include "gradwire.domain" $ }}:50051
{{- end -}}
{{- end -}}

{{- define "gradwire.domain" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end -}}

{{/* Takes the root and a component. No version, because selectors and a Job's pods cannot change. */}}
{{- define "gradwire.labels" -}}
app.kubernetes.io/name: gradwire
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* What the shards' pods and the workers' have in common. */}}
{{- define "gradwire.pod" -}}
# A Service named gradwire-* would add GRADWIRE_* variables, which is where settings are read from.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}

{{- define "gradwire.container" -}}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
{{- end -}}

{{/* Takes a volume's name, a Secret's, and its keys. A pod gets no other key, and waits for a missing one. */}}
{{- define "gradwire.secretVolume" -}}
- name: {{ index . 0 }}
  secret:
    secretName: {{ index . 1 | quote }}
    defaultMode: 288 # 0440
    items:
      {{- range slice . 2 }}
      - { key: {{ . }}, path: {{ . }} }
      {{- end }}
{{- end -}}
