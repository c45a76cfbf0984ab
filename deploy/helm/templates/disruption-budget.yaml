apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kneegate.name" . }}
  labels: {{- include "kneegate.selector" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kneegate.selector" . | nindent 6 }}
