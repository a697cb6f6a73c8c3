# Long videos on S3, resampled to 16 fps and cut into consecutive clips.
apiVersion: stoker.dev/v1alpha1
kind: EncodeJob
metadata:
  name: footage
spec:
  workers:
    nodes: 2
    gpusPerNode: 8
    envFrom:
      - secretRef: {name: s3}   # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION
  source:
    path: s3://my-bucket/footage
    metadata: captions.jsonl
    file: "videos/{name}"
    caption: {column: description}
  model:
    path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  video: {frameBuckets: [33, 49, 81], fps: 16, window: chunk, maxChunks: 20}
  output:
    path: s3://my-bucket/encoded/footage
