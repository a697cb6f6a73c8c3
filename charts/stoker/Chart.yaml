apiVersion: v2
name: stoker
description: A Kubernetes operator that encodes datasets and trains models on many GPUs.
type: application
version: 0.1.1
appVersion: 0.1.1
kubeVersion: ">=1.31.0-0"
keywords: [gpu, pytorch, training, diffusion]
