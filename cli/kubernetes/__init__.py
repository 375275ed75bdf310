"""Adds the sidecar to Kubernetes manifests."""
