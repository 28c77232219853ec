# The folder holds model.pt2 and baseline.safetensors.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: ranker
spec:
  predictor:
    model:
      modelFormat: {name: stability-sidecar}
      protocolVersion: grpc-v2
      storageUri: pvc://models/ranker/v1
