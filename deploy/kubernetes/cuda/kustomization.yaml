# The same, with the CUDA image and a GPU for each replica.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../cpu]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: opmill
      spec:
        # An update needs no spare GPU.
        strategy:
          rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
        template:
          spec:
            containers:
              - name: opmill
                image: opmill:cuda
                env:
                  - {name: OPMILL_DEVICE, value: gpu}
                resources:
                  limits: {nvidia.com/gpu: 1}
