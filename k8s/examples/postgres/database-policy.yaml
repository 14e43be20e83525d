# By its usual port, since the server may be anywhere.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: history-database}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: history}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 5432}]
