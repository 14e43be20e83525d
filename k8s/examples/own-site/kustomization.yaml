# A site of your own: its file, its images, its address and its workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dualplane
resources: [../../overlays/gpu]
configMapGenerator:
  - {name: site, behavior: replace, files: [site.yaml]}
images:
  - {name: dualplane, newName: registry.example/dualplane}
  - {name: kube-scheduler, newName: registry.example/kube-scheduler, newTag: v1.34.3}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata: {name: outputs}
      spec:
        template:
          spec:
            containers:
              - name: main
                env:
                  # The gateway's address for those who get alarms, such as https://cameras.example.
                  - {name: DUALPLANE_PUBLIC_URL, value: ""}
replicas:
  - {name: worker-cpu, count: 2}
  - {name: worker-gpu, count: 1}
