# GPU workers, beside the CPU ones.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dualplane
resources: [../cpu, worker.yaml]
components: [../../common]
