# One MPI job: a launcher, three workers, and the name by which the workers find the launcher.
# docs/kubernetes.md says how to make the Secret and the image of mpictl.
#
# To make it yours, change the two `image` lines of the containers, the launcher's `args`, and the
# workers' limits. The number of workers is written three times.
apiVersion: v1
kind: Service
metadata:
  name: pi
spec:
  selector: {app: pi, role: launcher}
  ports:
    - port: 7733
---
apiVersion: batch/v1
kind: Job
metadata:
  name: pi
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {app: pi, role: launcher}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: install
          image: registry.example.org/mpictl
          command: [cp, /mpictl, /opt/mpictl/mpictl]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: mpictl, mountPath: /opt/mpictl}
      containers:
        - name: launcher
          image: registry.example.org/pi
          command: [/opt/mpictl/mpictl, run, --on, kubernetes, --set, kubernetes.workers=3]
          args: [/app/pi]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          volumeMounts:
            - {name: mpictl, mountPath: /opt/mpictl, readOnly: true}
            - {name: secret, mountPath: /etc/mpictl/secret, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: mpictl, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: secret
          secret: {secretName: pi, defaultMode: 0440}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: pi-worker
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # A worker that fails is not replaced, and does not take the others with it.
  backoffLimitPerIndex: 0
  template:
    metadata:
      labels: {app: pi, role: worker}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: install
          image: registry.example.org/mpictl
          command: [cp, /mpictl, /opt/mpictl/mpictl]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: mpictl, mountPath: /opt/mpictl}
      containers:
        - name: worker
          image: registry.example.org/pi
          command: [/opt/mpictl/mpictl, agent, --token-file, /etc/mpictl/secret/token, --give-up-after, 5m]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The agent offers these as its cores and memory.
          resources:
            limits: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: mpictl, mountPath: /opt/mpictl, readOnly: true}
            - {name: secret, mountPath: /etc/mpictl/secret, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: mpictl, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        # The default of 64 MB is too small for MPI libraries.
        - {name: shm, emptyDir: {medium: Memory}}
        # Workers get the token, and not the key.
        - name: secret
          secret: {secretName: pi, defaultMode: 0440, items: [{key: token, path: token}]}
