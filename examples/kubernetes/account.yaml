# An account for the coordinators of users who may not make roles. An admin applies this once in each
# namespace, and those users then give `--set kubernetes.service-account=mpictl`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mpictl
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mpictl
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, list, watch, delete, deletecollection]}
  - {apiGroups: [""], resources: [pods/attach], verbs: [get, create]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mpictl
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mpictl}
subjects:
  - {kind: ServiceAccount, name: mpictl}
