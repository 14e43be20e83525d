# A site of your own: its file, its images and its workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dualplane
resources: [../../overlays/gpu]
configMapGenerator:
  - {name: site, behavior: replace, files: [site.yaml]}
images:
  - {name: dualplane, newName: registry.example/dualplane}
  - {name: kube-scheduler, newName: registry.example/kube-scheduler, newTag: v1.34.3}
replicas:
  - {name: worker-cpu, count: 2}
  - {name: worker-gpu, count: 1}
