# The files of this folder that k8s/ mounts too. kustomize reads none outside a kustomization's own folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: nats
    files: [nats/nats.conf, nats/start, nats/supervise, nats/users.conf]
  - name: rabbitmq
    files:
      - rabbitmq/check-ready
      - rabbitmq/disk_guard.erl
      - rabbitmq/enabled_plugins
      - rabbitmq/plain.conf
      - rabbitmq/rabbitmq.conf
      - rabbitmq/supervise
  - name: site
    files: [demo/site.yaml]
