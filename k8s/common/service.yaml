apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      securityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
      containers:
        - name: main
          env:
            # Not /run/secrets, under which the kubelet mounts an account's token.
            - {name: DUALPLANE_SECRETS_DIR, value: /etc/dualplane/secrets}
            - {name: DUALPLANE_METRICS_PORT, value: "9470"}
            # Metrics name every tenant's streams, so they stay off any second network.
            - name: DUALPLANE_METRICS_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: metrics, containerPort: 9470}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: secrets, mountPath: /etc/dualplane/secrets, readOnly: true}
      volumes:
        - name: secrets
          secret: {defaultMode: 0440}
