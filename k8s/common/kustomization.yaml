# What the workloads have in common. Each calls its first container `main`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: confined.yaml
    target: {kind: Deployment|StatefulSet}
  - path: service.yaml
    target: {kind: Deployment|StatefulSet, name: extender|gateway|history|ingest|migrator|outputs|predictor|scheduler|worker-.*}
  - patch: '[{"op": "replace", "path": "/spec/template/spec/automountServiceAccountToken", "value": true}]'
    target: {kind: Deployment, name: extender}
