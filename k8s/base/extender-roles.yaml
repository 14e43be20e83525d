apiVersion: v1
kind: ServiceAccount
metadata: {name: extender}
---
# All that the extender needs. The roles below it are for the kube-scheduler in the same pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: dualplane-extender}
rules:
  - {apiGroups: [""], resources: [pods, nodes, namespaces], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/binding, pods/eviction], verbs: [create]}
  # To have a waiting pod tried again.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  # For when every borrower is behind a disruption budget.
  - {apiGroups: [""], resources: [pods], verbs: [get, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: dualplane-extender}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "dualplane-extender"}
subjects: [{kind: ServiceAccount, name: extender, namespace: dualplane}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: dualplane-kube-scheduler}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:kube-scheduler"}
subjects: [{kind: ServiceAccount, name: extender, namespace: dualplane}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: dualplane-volume-scheduler}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:volume-scheduler"}
subjects: [{kind: ServiceAccount, name: extender, namespace: dualplane}]
