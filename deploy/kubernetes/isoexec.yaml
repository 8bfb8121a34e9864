# One gateway inside any image. Make its token first:
#   kubectl create secret generic isoexec --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: isoexec
spec:
  # A session lives in one Pod, so clients address Pods by name: isoexec-0.isoexec.
  clusterIP: None
  selector:
    app.kubernetes.io/name: isoexec
  ports:
    - name: http
      port: 44772
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: isoexec
spec:
  serviceName: isoexec
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: isoexec
  template:
    metadata:
      labels:
        app.kubernetes.io/name: isoexec
    spec:
      # Nothing here talks to the cluster.
      automountServiceAccountToken: false
      # A Service named isoexec would otherwise put variables named ISOEXEC_* in every session.
      enableServiceLinks: false
      initContainers:
        - name: install
          image: isoexec:0.1.0
          command: [cp, /usr/local/bin/isoexec, /opt/isoexec/isoexec]
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: executable, mountPath: /opt/isoexec}
      containers:
        - name: sandbox
          # Your task's image. Sessions see its files and tools.
          image: python:3.12
          command: [/opt/isoexec/isoexec, serve, --port=44772, --max-sessions=512]
          env:
            - name: EXECD_ACCESS_TOKEN
              valueFrom:
                secretKeyRef: {name: isoexec, key: token}
          ports:
            - {name: http, containerPort: 44772}
          securityContext:
            runAsUser: 0
            capabilities:
              drop: [ALL]
              # The first makes namespaces and mounts. The rest are among a container's defaults.
              add: [SYS_ADMIN, AUDIT_WRITE, CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, NET_BIND_SERVICE, NET_RAW, SETFCAP, SETGID, SETPCAP, SETUID, SYS_CHROOT]
            # The runtime's default profiles refuse pivot_root and mount. Sessions get a filter of their own.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
          # Makes a real session, so a Pod that cannot isolate never turns ready, and its events say why.
          startupProbe:
            exec:
              command: [/opt/isoexec/isoexec, doctor]
            periodSeconds: 2
            timeoutSeconds: 30
            failureThreshold: 5
          # /ping needs the token, and an HTTP probe cannot take a header from a Secret.
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 5
          # Patient, because restarting the container ends every session.
          livenessProbe:
            tcpSocket: {port: http}
            periodSeconds: 10
            failureThreshold: 12
          # The gateway keeps all sessions below the memory limit. Storage is reserved for two full sessions.
          resources:
            requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 32Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: executable, mountPath: /opt/isoexec, readOnly: true}
            # An overlay's upper directory cannot be on the container's root, which is an overlay itself.
            - {name: state, mountPath: /var/lib/execd}
            - {name: workspace, mountPath: /workspace}
      volumes:
        - {name: executable, emptyDir: {}}
        # It has no sizeLimit: the gateway cannot see one, and passing it would evict the Pod.
        - {name: state, emptyDir: {}}
        - {name: workspace, emptyDir: {}}
