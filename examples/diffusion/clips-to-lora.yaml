# A folder of clips with .txt captions, to a LoRA for each of Wan2.2's two experts (Apache-2.0).
apiVersion: stoker.dev/v1alpha1
kind: EncodeJob
metadata:
  name: clips
spec:
  workers:
    gpusPerNode: 1
    securityContext: {fsGroup: 1000}
    volumes:
      - {claimName: datasets, mountPath: /data}
  source:
    path: clips
  model:
    path: Wan-AI/Wan2.2-T2V-A14B-Diffusers
  video: {frameBuckets: [33, 49, 81]}
  output:
    path: encoded/clips
---
apiVersion: stoker.dev/v1alpha1
kind: TrainJob
metadata:
  name: clips-lora
spec:
  workers:
    gpusPerNode: 4
    securityContext: {fsGroup: 1000}
    volumes:
      - {claimName: datasets, mountPath: /data}
  diffusion:
    model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
    datasets:
      - encodeJob: clips
    lora: {rank: 32}
    base: {precision: fp8}   # the two experts take 57 GB in bf16, and half of that in fp8
    captionDropout: 0.1
    validationFraction: 0.05
  training: {globalBatchSize: 4, epochs: 20, learningRate: 1e-4}
  evaluation:
    everyEpochs: 2
    prompts:
      - {text: waves break on a rocky shore, width: 832, height: 480, frames: 49}
  checkpoint: {everyEpochs: 2}
  output:
    path: runs/clips-lora
