# A folder of photos with .txt captions, to a Flux LoRA, on one 24 GB card.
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
    env:
      - name: HF_TOKEN
        valueFrom: {secretKeyRef: {name: huggingface, key: token}}
  source:
    path: photos
  model:
    path: black-forest-labs/FLUX.1-dev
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
    env:
      - name: HF_TOKEN
        valueFrom: {secretKeyRef: {name: huggingface, key: token}}
  diffusion:
    model: black-forest-labs/FLUX.1-dev
    datasets:
      - encodeJob: photos
    lora: {rank: 16}
    base: {precision: fp8}   # remove this on a card with 40 GB or more
  training: {globalBatchSize: 4, microBatchSize: 1, steps: 2000, learningRate: 1e-4, warmupSteps: 100}
  evaluation:
    everySteps: 250
    prompts:
      - {text: a lighthouse at dusk, width: 1024, height: 768}
  checkpoint: {everySteps: 250}
  output:
    path: runs/photos-lora
