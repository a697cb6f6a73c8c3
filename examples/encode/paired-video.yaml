# Two clips and one caption for each sample, in SpatialVID's layout, from Wan's original checkpoints.
apiVersion: stoker.dev/v1alpha1
kind: EncodeJob
metadata:
  name: paired-video
spec:
  workers:
    nodes: 4
    gpusPerNode: 8
    volumes:
      - {claimName: datasets, mountPath: /data}
  source:
    path: SpatialVID
    metadata: data/train/SpatialVID_HQ_metadata.csv
    id: "{id}"
    streams:
      gt: "{video path}"
      corrupted: "generated/{id}.mp4"
    caption: {file: "{annotation path}/caption.json", key: SceneDescription}
  model:
    family: wan
    vae: models/Wan2.1_VAE.pth
    textEncoder: models/models_t5_umt5-xxl-enc-bf16.pth
    tokenizer: google/umt5-xxl
  size: {width: 832, height: 480, fit: stretch}
  video: {frames: 81, short: repeatLast}
  output:
    path: encoded/paired-video
