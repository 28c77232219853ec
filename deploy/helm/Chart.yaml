apiVersion: v2
name: stability-sidecar
description: Serve a PyTorch model, or stand in front of its server, and alert with the name of the layer that fails.
type: application
version: 0.1.0
appVersion: "0.1.0"
# Native sidecars are on by default from 1.29, and the preStop sleep from 1.30.
kubeVersion: ">=1.30.0-0"
