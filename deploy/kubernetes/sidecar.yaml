# A native sidecar (Kubernetes 1.29 or later): it is ready before the application starts, and
# stops after it. Build the image, push it to your registry, and put its name below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 1
  selector:
    matchLabels:
      app: app
  template:
    metadata:
      labels:
        app: app
    spec:
      terminationGracePeriodSeconds: 60
      # From Kubernetes 1.32 these are allowed, and they bound the proxy's window:
      # securityContext:
      #   sysctls:
      #     - {name: net.ipv4.tcp_wmem, value: "4096 16384 33554432"}
      #     - {name: net.ipv4.tcp_rmem, value: "4096 131072 33554432"}
      initContainers:
        - name: warpproxy
          image: registry.example.com/warpproxy:0.1.0
          args: [run, --sidecar, --log-format, json]
          restartPolicy: Always
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW, BPF, PERFMON]
          # The probes run inside, so the admin server can stay on loopback. There is no readiness
          # probe: without the proxy the pod still serves, only slower.
          startupProbe:
            exec:
              command: [python3, -IS, /opt/warpproxy/healthcheck.py, /readyz]
            periodSeconds: 1
            timeoutSeconds: 4
            failureThreshold: 30
          livenessProbe:
            exec:
              command: [python3, -IS, /opt/warpproxy/healthcheck.py]
            periodSeconds: 10
            timeoutSeconds: 4
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
            # No CPU limit: throttling adds the very jitter that the proxy is there to ride out.
            # Socket buffers count as memory, up to 64 MB for each fast flow.
            limits:
              memory: 1Gi
      containers:
        - name: app
          image: docker.io/library/nginx:stable
          ports:
            - containerPort: 80
