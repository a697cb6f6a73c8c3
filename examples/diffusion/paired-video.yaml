# Two clips and a caption for each row of pairs/pairs.csv (id, real, damaged, text). Wan learns to
# turn the damaged clip into the real one.
apiVersion: stoker.dev/v1alpha1
kind: EncodeJob
metadata:
  name: pairs
spec:
  workers:
    nodes: 4
    gpusPerNode: 8
    securityContext: {fsGroup: 1000}
    volumes:
      - {claimName: datasets, mountPath: /data}
  source:
    path: pairs
    metadata: pairs.csv
    id: "{id}"
    streams: {gt: "{real}", corrupted: "{damaged}"}
    caption: {column: text}
  model:
    family: wan
    vae: models/Wan2.1_VAE.pth
    textEncoder: models/models_t5_umt5-xxl-enc-bf16.pth
    tokenizer: google/umt5-xxl
  size: {width: 832, height: 480, fit: stretch}
  video: {frames: 81, short: repeatLast}
  output:
    path: encoded/pairs
---
apiVersion: stoker.dev/v1alpha1
kind: TrainJob
metadata:
  name: corrector
spec:
  workers:
    nodes: 4
    minNodes: 2
    gpusPerNode: 8
    securityContext: {fsGroup: 1000}
    volumes:
      - {claimName: datasets, mountPath: /data}
  diffusion:
    model: models/Wan2.1-Fun-1.3B-InP-Diffusers
    datasets:
      - {encodeJob: pairs, stream: gt, conditionStream: corrupted}
    validationFraction: 0.002
  training: {globalBatchSize: 32, epochs: 2, learningRate: 1e-5, parallelism: fsdp, gradientCheckpointing: true}
  evaluation:
    everySteps: 500
    prompts:
      - {text: a walk along a city street, image: pairs/preview.mp4}
  output:
    path: runs/corrector
