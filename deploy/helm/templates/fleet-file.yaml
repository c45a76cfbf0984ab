{{- with .Values.fleetFile }}
{{- if not (kindIs "string" .) }}{{ fail "fleetFile is TOML text: use --set-file fleetFile=fleet.toml" }}{{ end }}
{{- if $.Values.secret.fleet }}{{ fail "Give fleetFile or secret.fleet, not both" }}{{ end }}
{{- if regexMatch "(?i)api.key=|://[^/\"'\\s]*@" . }}
{{- fail "fleetFile has a key or a password: put it in the Secret as fleet.toml, and set secret.fleet" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kneegate.name" $ }}-fleet
  labels: {{- include "kneegate.selector" $ | nindent 4 }}
data:
  fleet.toml: {{ toJson . }}
{{- end }}
