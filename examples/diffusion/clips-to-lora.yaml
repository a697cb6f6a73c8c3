# A folder of clips with .txt captions, to a LoRA of Wan's text-to-video model.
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
    path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  video: {frameBuckets: [33, 49, 81], fps: 16}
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
    model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
    datasets:
      - encodeJob: clips
    lora: {rank: 32}
    captionDropout: 0.1
    validationFraction: 0.05
  training: {globalBatchSize: 4, epochs: 20, learningRate: 1e-4, gradientCheckpointing: true}
  evaluation:
    everyEpochs: 2
    prompts:
      - {text: waves break on a rocky shore, width: 832, height: 480, frames: 49}
  checkpoint: {everyEpochs: 2}
  output:
    path: runs/clips-lora
