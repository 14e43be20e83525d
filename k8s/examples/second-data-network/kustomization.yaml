# Frames and results on each node's eth1, by Multus with macvlan and whereabouts. Commands stay on the pod network.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dualplane
resources: [../../overlays/cpu, networks.yaml]
patches:
  - path: broker.yaml
  - path: lane.yaml
    target: {kind: Deployment|StatefulSet, name: ingest|worker-.*}
