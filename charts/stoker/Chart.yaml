apiVersion: v2
name: stoker
description: A Kubernetes operator that encodes datasets and trains models on many GPUs.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.31.0-0"
keywords: [gpu, pytorch, training, diffusion]
