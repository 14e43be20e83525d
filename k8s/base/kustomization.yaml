# Everything but the workers, which the overlays add. See docs/guides/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dualplane
resources:
  - ../../docker
  - namespace.yaml
  - nats.yaml
  - rabbitmq.yaml
  - gateway.yaml
  - control.yaml
  - ingest.yaml
  - outputs.yaml
  - history.yaml
  - site.yaml
  - extender.yaml
  - extender-roles.yaml
  - admission.yaml
  - disruption-budgets.yaml
  - network-policies.yaml
components: [../common]
configMapGenerator:
  - name: kube-scheduler
    files: [kube-scheduler.yaml]
