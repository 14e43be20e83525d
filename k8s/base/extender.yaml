# Each kube-scheduler has an extender of its own, on loopback. Only the pair that holds the lease is asked.
apiVersion: apps/v1
kind: Deployment
metadata: {name: extender}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: extender}
  template:
    metadata:
      labels: {app.kubernetes.io/name: extender}
    spec:
      serviceAccountName: extender
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: extender}
      containers:
        - name: main
          image: dualplane:cpu
          args: [serve, extender]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
        - name: kube-scheduler
          image: kube-scheduler:v1.34.3
          command: [kube-scheduler]
          args: [--config=/etc/dualplane/kube-scheduler.yaml, --authentication-skip-lookup]
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          livenessProbe:
            httpGet: {path: /livez, port: 10259, scheme: HTTPS}
            initialDelaySeconds: 15
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: 10259, scheme: HTTPS}
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/dualplane, readOnly: true}
      volumes:
        - name: config
          configMap: {name: kube-scheduler}
        - name: secrets
          secret:
            secretName: secrets-nats-users
            items: [{key: extender, path: dualplane_nats_url}]
