# The history in a PostgreSQL of your own, whose address is the key `url` of the Secret `history-database`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dualplane
resources: [../../overlays/cpu, database-policy.yaml]
patches:
  - path: database.yaml
