# A connection needs leave at both ends. This first policy takes away all but DNS, and the others give back.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: closed}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: management-in}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: nats}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 4222}]
      from:
        - podSelector:
            matchExpressions:
              - key: app.kubernetes.io/name
                operator: In
                values: [extender, gateway, history, ingest, migrator, outputs, predictor, scheduler, worker]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: management-out}
spec:
  podSelector:
    matchExpressions:
      - key: app.kubernetes.io/name
        operator: In
        values: [extender, history, migrator, predictor, scheduler, worker]
  policyTypes: [Egress]
  egress:
    - ports: [{port: 4222}]
      to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: nats}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: data-in}
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [gateway, rabbitmq]}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 5672}, {port: 8470}]
      from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [gateway, ingest, site, worker]}
        - namespaceSelector:
            matchExpressions: [{key: dualplane/tenant, operator: Exists}]
    - ports: [{port: 5672}]
      from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [history, outputs]}
    - ports: [{port: 15672}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: gateway}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: data-out}
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [site, worker]}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 5672}, {port: 8470}]
      to:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [gateway, rabbitmq]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: history}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: history}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 8472}]
      from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [gateway, outputs]}
  egress:
    - ports: [{port: 5672}]
      to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: rabbitmq}
---
# Model downloads, cameras and outputs' endpoints may be anywhere. These services are on both planes anyway.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: outside}
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [gateway, ingest, outputs]}
  policyTypes: [Egress]
  egress: [{}]
---
# By its usual ports, since no selector names it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: api-server}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: extender}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 443}, {port: 6443}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: metrics}
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9470}]
      from:
        - namespaceSelector:
            matchLabels: {dualplane/monitoring: "true"}
