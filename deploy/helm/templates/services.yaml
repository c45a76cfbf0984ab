apiVersion: v1
kind: Service
metadata:
  name: {{ include "kneegate.name" . }}
  labels: {{- include "kneegate.selector" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "kneegate.selector" . | nindent 4 }}
  ports:
    - name: {{ include "kneegate.scheme" . }}
      port: {{ .Values.service.port }}
      targetPort: http
      {{- if .Values.tlsSecret }}
      appProtocol: https
      {{- end }}
---
# A Service of its own, so that a load balancer in front of the first never exposes it.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kneegate.name" . }}-admin
  labels:
    {{- include "kneegate.selector" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "kneegate.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: 9464, targetPort: admin}
