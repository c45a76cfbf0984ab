{{- if .Values.monitoring.enabled }}
{{- $labels := merge (include "kneegate.selector" . | fromYaml) .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "kneegate.name" . }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      {{- include "kneegate.selector" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - port: admin
      interval: {{ .Values.monitoring.interval }}
      relabelings:
        # The dashboard and the alerts tell fleets apart by job.
        - {targetLabel: job, replacement: "{{ .Release.Namespace }}/{{ .Release.Name }}"}
{{- if .Values.monitoring.alertsAndDashboard }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "kneegate.name" . }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "monitoring/alerts.yml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kneegate.name" . }}-dashboard
  labels:
    {{- include "kneegate.selector" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  kneegate.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
{{- end }}
