# Applies the site file. The ConfigMap's name follows its content, so an edit starts a new pod.
apiVersion: apps/v1
kind: Deployment
metadata: {name: site}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: site}
  template:
    metadata:
      labels: {app.kubernetes.io/name: site}
    spec:
      securityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
      containers:
        - name: main
          image: dualplane:cpu
          command: [as-admin, python, /opt/tools/apply_site.py]
          env:
            - {name: DUALPLANE_URL, value: "http://gateway:8470"}
            - {name: DUALPLANE_SITE, value: /site}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 512Mi}
          readinessProbe:
            exec:
              command: [test, -e, /tmp/applied]
          volumeMounts:
            - {name: site, mountPath: /site, readOnly: true}
            - {name: site-secrets, mountPath: /site/secrets, readOnly: true}
            - {name: secrets, mountPath: /run/secrets, readOnly: true}
            - {name: admin-token, mountPath: /run/admin, readOnly: true}
            - {name: data, mountPath: /var/lib/dualplane}
      volumes:
        - name: site
          configMap: {name: site}
        - name: site-secrets
          secret: {secretName: site-secrets, optional: true, defaultMode: 0440}
        - name: secrets
          secret: {secretName: secrets-admin, defaultMode: 0440}
        - name: admin-token
          secret: {secretName: admin-token, optional: true, defaultMode: 0440}
        - name: data
          emptyDir: {sizeLimit: 1Gi}
