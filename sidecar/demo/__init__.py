"""`sidecar demo`: the whole job on a small model, with nothing to download."""
