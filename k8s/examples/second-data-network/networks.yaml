apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata: {name: data}
spec:
  config: >-
    {"cniVersion": "0.3.1", "type": "macvlan", "master": "eth1",
    "ipam": {"type": "whereabouts", "range": "10.1.0.0/24", "range_start": "10.1.0.10"}}
---
# The same link, with a fixed address: a Service cannot lead to a second interface.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata: {name: data-broker}
spec:
  config: >-
    {"cniVersion": "0.3.1", "type": "macvlan", "master": "eth1",
    "ipam": {"type": "static", "addresses": [{"address": "10.1.0.2/24"}]}}
