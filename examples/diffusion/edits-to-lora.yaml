# Pictures from before and after an edit, to a LoRA of Qwen-Image-Edit (Apache-2.0).
# edits/after/street.txt holds the instruction that turns before/street.jpg into after/street.jpg.
apiVersion: stoker.dev/v1alpha1
kind: EncodeJob
metadata:
  name: edits
spec:
  workers:
    gpusPerNode: 1
    securityContext: {fsGroup: 1000}
    volumes:
      - {claimName: datasets, mountPath: /data}
  source:
    path: edits
    include: ["after/*"]
    references: ["before/{name}"]
  model:
    path: Qwen/Qwen-Image-Edit-2511
  output:
    path: encoded/edits
---
apiVersion: stoker.dev/v1alpha1
kind: TrainJob
metadata:
  name: edits-lora
spec:
  workers:
    gpusPerNode: 1
    securityContext: {fsGroup: 1000}
    volumes:
      - {claimName: datasets, mountPath: /data}
  diffusion:
    model: Qwen/Qwen-Image-Edit-2511   # its frozen weights take 41 GB in bf16
    datasets:
      - encodeJob: edits
    lora: {rank: 16}
  training: {globalBatchSize: 2, steps: 2000, learningRate: 1e-4, gradientCheckpointing: true}
  evaluation:
    everySteps: 250
    prompts:
      - {text: make it winter, references: [edits/before/street.jpg]}
  checkpoint: {everySteps: 250}
  output:
    path: runs/edits-lora
