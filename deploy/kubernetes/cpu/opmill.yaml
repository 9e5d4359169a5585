# Two replicas over one store. They need a secret named opmill: see docs/deployment.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: opmill-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: opmill
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: opmill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: opmill}
    spec:
      # Or the service below would set OPMILL_PORT, to tcp://ADDRESS:8000.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause before SIGTERM, then OPMILL_DRAIN_SECONDS, and some to spare.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: opmill
          image: opmill:cpu
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: OPMILL_API_KEY
              valueFrom:
                secretKeyRef: {name: opmill, key: api-key}
            - name: OPMILL_RUN_KEY
              valueFrom:
                secretKeyRef: {name: opmill, key: run-key, optional: true}
            - {name: OPMILL_LOG_FORMAT, value: json}
            - {name: OPMILL_MAX_STORE_BYTES, value: 90GiB}
          resources:
            requests: {cpu: "2", memory: 16Gi}
            limits: {memory: 16Gi}
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # The server restarts its own engine, so this asks only the front end.
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
          lifecycle:
            # Connections keep arriving until every node has heard that the pod is leaving.
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: opmill-models}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: opmill
spec:
  selector: {app.kubernetes.io/name: opmill}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: opmill
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: opmill}
