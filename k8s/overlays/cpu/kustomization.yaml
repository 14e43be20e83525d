apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dualplane
resources: [../../base, worker.yaml]
components: [../../common]
