# A folder of photos with .txt captions, to a LoRA of FLUX.2 klein 4B (Apache-2.0).
apiVersion: stoker.dev/v1alpha1
kind: EncodeJob
metadata:
  name: photos
spec:
  workers:
    gpusPerNode: 1
    securityContext: {fsGroup: 1000}
    volumes:
      - {claimName: datasets, mountPath: /data}
  source:
    path: photos
  model:
    path: black-forest-labs/FLUX.2-klein-base-4B
  size: {resolution: 1024}
  output:
    path: encoded/photos
---
apiVersion: stoker.dev/v1alpha1
kind: TrainJob
metadata:
  name: photos-lora
spec:
  workers:
    gpusPerNode: 1
    securityContext: {fsGroup: 1000}
    volumes:
      - {claimName: datasets, mountPath: /data}
  diffusion:
    model: black-forest-labs/FLUX.2-klein-base-4B
    datasets:
      - encodeJob: photos
    lora: {rank: 16}
  training: {globalBatchSize: 4, microBatchSize: 1, steps: 2000, learningRate: 1e-4, warmupSteps: 100}
  evaluation:
    everySteps: 250
    prompts:
      - {text: a lighthouse at dusk, width: 1024, height: 768}
  checkpoint: {everySteps: 250}
  output:
    path: runs/photos-lora
