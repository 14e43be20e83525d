apiVersion: v1
kind: Service
metadata: {name: rabbitmq}
spec:
  selector: {app.kubernetes.io/name: rabbitmq}
  ports:
    - {name: amqp, port: 5672}
    - {name: admin, port: 15672}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: rabbitmq}
spec:
  replicas: 1
  serviceName: rabbitmq
  selector:
    matchLabels: {app.kubernetes.io/name: rabbitmq}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rabbitmq}
    spec:
      securityContext: {runAsUser: 999, runAsGroup: 999, fsGroup: 999}
      terminationGracePeriodSeconds: 60
      containers:
        - name: main
          image: rabbitmq:4.2
          args: [bash, /etc/dualplane/supervise]
          # compose.yaml gives the reasons for most.
          env:
            - {name: RABBITMQ_NODENAME, value: rabbit@localhost}
            - {name: RABBITMQ_CONFIG_FILE, value: /etc/dualplane/rabbitmq.conf}
            - {name: RABBITMQ_CONFIG_FILES, value: /etc/dualplane/plain.conf}
            - {name: RABBITMQ_ENABLED_PLUGINS_FILE, value: /etc/dualplane/enabled_plugins}
            - {name: RABBITMQ_LOG_BASE, value: /tmp}
            - {name: RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS, value: +sbwt none +sbwtdcpu none +sbwtdio none}
            - {name: ERL_CRASH_DUMP_SECONDS, value: "0"}
            - {name: ERL_EPMD_ADDRESS, value: 127.0.0.1}
            - {name: ERL_MAX_PORTS, value: "16384"} # A pod has no ulimits.
            - {name: HOME, value: /tmp} # On the volume, fsGroup would open Erlang's cookie to the group.
            - {name: MEMORY_LIMIT, value: 2GB}
            - {name: DISK_RESERVE, value: 2GB}
          resources:
            requests: {cpu: 500m, memory: 3Gi}
            limits: {memory: 3Gi}
          # A restart would not help one that waits for room, and would delay its return.
          startupProbe: &alive
            exec:
              command: [bash, -c, "test -e /tmp/waiting-for-room || : </dev/tcp/127.0.0.1/5672"]
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 60
          livenessProbe: {<<: *alive, periodSeconds: 10, failureThreshold: 6}
          readinessProbe:
            exec:
              command: [bash, /etc/dualplane/check-ready]
            periodSeconds: 5
            timeoutSeconds: 10
          volumeMounts:
            - {name: config, mountPath: /etc/dualplane, readOnly: true}
            - {name: secrets, mountPath: /run/secrets, readOnly: true}
            - {name: data, mountPath: /var/lib/rabbitmq}
      volumes:
        - name: config
          configMap: {name: rabbitmq}
        - name: secrets
          secret: {secretName: secrets-rabbitmq, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
