apiVersion: v1
kind: Service
metadata:
  name: {{ quote .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gradwire.labels" (list . "shard") | nindent 4 }}
spec:
  clusterIP: None
  # So that clients do not cache "no such name" while a shard restores its state.
  publishNotReadyAddresses: true
  selector: {{- include "gradwire.labels" (list . "shard") | nindent 4 }}
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
    - { name: http, port: 9090, targetPort: http }
