# Six photos to latents and text embeddings, then a small PixArt trained on them from scratch.
apiVersion: stoker.dev/v1alpha1
kind: EncodeJob
metadata:
  name: demo
spec:
  workers: {nodes: 2}
  source:
    path: photos
  model:
    family: pixart
    vae: stabilityai/sd-vae-ft-mse
    textEncoder: google-t5/t5-small
  size: {width: 128, height: 128}
  output:
    path: encoded/demo
---
apiVersion: stoker.dev/v1alpha1
kind: TrainJob
metadata:
  name: demo
spec:
  workers: {nodes: 2}
  diffusion:
    # No `model`: a new denoiser of this size, with the dataset's VAE and text encoder.
    config: {num_layers: 2, num_attention_heads: 4, attention_head_dim: 32, sample_size: 16}
    scheduler:
      _class_name: DDIMScheduler
      prediction_type: v_prediction
      timestep_spacing: trailing
      clip_sample: false
    datasets:
      - {encodeJob: demo, repeats: 2}
  training: {globalBatchSize: 12, steps: 1000, learningRate: 2e-3, warmupSteps: 30, schedule: cosine}
  evaluation:
    prompts:
      - {text: a man with a camera on a tripod, steps: 20, guidance: 1}
      - {text: a tabby cat with green eyes, steps: 20, guidance: 1}
      - {text: a red cup of coffee, steps: 20, guidance: 1}
      - {text: rows of ancient coins, steps: 20, guidance: 1}
      - {text: distant galaxies, steps: 20, guidance: 1}
      - {text: a rocket on its launch pad, steps: 20, guidance: 1}
  output:
    path: runs/demo
