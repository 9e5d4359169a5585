# opmill as a KServe runtime, and a service on it. See docs/deployment.md.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: opmill
spec:
  supportedModelFormats:
    - {name: onnx, version: "1"}
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: opmill:cpu
      args: [serve]
      ports:
        - {containerPort: 8080, protocol: TCP}
      env:
        - {name: OPMILL_PORT, value: "8080"}
        - {name: OPMILL_MODELS_DIR, value: /mnt/models}
        - {name: OPMILL_LOG_FORMAT, value: json}
        # Within the pod's default 30 seconds of grace.
        - {name: OPMILL_DRAIN_SECONDS, value: "25"}
        - name: OPMILL_API_KEY
          valueFrom:
            secretKeyRef: {name: opmill, key: api-key}
      resources:
        requests: {cpu: "2", memory: 16Gi}
        limits: {cpu: "2", memory: 16Gi}
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        initialDelaySeconds: 120
        timeoutSeconds: 5
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: models
spec:
  predictor:
    model:
      modelFormat: {name: onnx}
      runtime: opmill
      protocolVersion: v2
      # A Triton repository or an opmill store: NAME/VERSION/model.onnx.
      storageUri: pvc://opmill-models
