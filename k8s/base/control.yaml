# A leader and a standby.
apiVersion: apps/v1
kind: Deployment
metadata: {name: scheduler}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: scheduler}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: scheduler}
      containers:
        - name: main
          image: dualplane:cpu
          args: [serve, scheduler]
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
      volumes:
        - name: secrets
          secret:
            secretName: secrets-nats-users
            items: [{key: scheduler, path: dualplane_nats_url}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: migrator}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: migrator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: migrator}
    spec:
      containers:
        - name: main
          image: dualplane:cpu
          args: [serve, migrator]
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
      volumes:
        - name: secrets
          secret:
            secretName: secrets-nats-users
            items: [{key: migrator, path: dualplane_nats_url}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: predictor}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: predictor}
  template:
    metadata:
      labels: {app.kubernetes.io/name: predictor}
    spec:
      containers:
        - name: main
          image: dualplane:cpu
          args: [serve, predictor]
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
      volumes:
        - name: secrets
          secret:
            secretName: secrets-nats-users
            items: [{key: predictor, path: dualplane_nats_url}]
