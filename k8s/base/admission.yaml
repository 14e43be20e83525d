apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: dualplane-gpu-pods}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: dualplane/exempt, operator: NotIn, values: ["true"]}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: asks-for-gpus
      expression: >-
        (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
        container.?resources.?limits['nvidia.com/gpu'].orValue('0') != '0')
  validations:
    - expression: namespaceObject.metadata.?labels['dualplane/tenant'].orValue('') != ''
      message: GPUs belong to tenants, and this namespace has none; have an admin label it dualplane/tenant=NAME
    - expression: object.spec.schedulerName == 'dualplane'
      message: "GPUs are given out by dualplane; set schedulerName: dualplane"
    - expression: object.spec.?nodeName.orValue('') == ''
      message: a pod with GPUs may not set nodeName; choose nodes by nodeSelector or affinity
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: dualplane-gpu-pods}
spec: {policyName: dualplane-gpu-pods, validationActions: [Deny]}
---
# Where teams may make or edit namespaces, they still cannot choose their tenant.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: dualplane-namespace-labels}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [namespaces, namespaces/status, namespaces/finalize]
        operations: [CREATE, UPDATE]
  validations:
    - expression: >-
        ['dualplane/tenant', 'dualplane/exempt', 'dualplane/monitoring'].all(label,
        object.metadata.?labels[label].orValue('') ==
        (oldObject == null ? '' : oldObject.metadata.?labels[label].orValue('')))
        || authorizer.group('').resource('namespaces').check('assign-tenant').allowed()
      message: a namespace's dualplane/ labels need the verb assign-tenant on namespaces; ask a cluster admin
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: dualplane-namespace-labels}
spec: {policyName: dualplane-namespace-labels, validationActions: [Deny]}
