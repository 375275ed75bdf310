apiVersion: v2
name: rankwatch
description: Names, within seconds, the rank that hangs or slows a distributed training job.
type: application
version: 0.1.0
appVersion: "0.1.0"
# An older cluster takes a native sidecar for an init container, which blocks the pod for good.
kubeVersion: ">=1.29.0-0"
keywords: [distributed-training, pytorch, nccl, monitoring]
