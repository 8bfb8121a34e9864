# For deploy/ray. Each worker Pod gets one gateway, on loopback with a token of its own, so there is no Secret.
# isoexec.yaml explains the security context and the volumes.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: isoexec
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    # Keeps gateways and attempts off the head, which cannot isolate.
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: head
            image: isoexec-ray:0.1.0
            env:
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {cpu: "1", memory: 4Gi}
  workerGroupSpecs:
    - groupName: rollouts
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          automountServiceAccountToken: false
          initContainers:
            - name: install
              image: isoexec:0.1.0
              command: [cp, /usr/local/bin/isoexec, /opt/isoexec/isoexec]
              volumeMounts:
                - {name: executable, mountPath: /opt/isoexec}
          containers:
            - name: worker
              image: isoexec-ray:0.1.0
              env:
                - {name: ISOEXEC_MAX_SESSIONS, value: "1024"}
              securityContext:
                runAsUser: 0
                capabilities:
                  drop: [ALL]
                  add: [SYS_ADMIN, AUDIT_WRITE, CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, NET_BIND_SERVICE, NET_RAW, SETFCAP, SETGID, SETPCAP, SETUID, SYS_CHROOT]
                seccompProfile: {type: Unconfined}
                appArmorProfile: {type: Unconfined}
              resources:
                requests: {cpu: "4", memory: 8Gi, ephemeral-storage: 32Gi}
                limits: {cpu: "4", memory: 8Gi}
              volumeMounts:
                - {name: executable, mountPath: /opt/isoexec, readOnly: true}
                - {name: state, mountPath: /var/lib/execd}
          volumes:
            - {name: executable, emptyDir: {}}
            - {name: state, emptyDir: {}}
