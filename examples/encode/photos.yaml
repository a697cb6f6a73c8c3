# Photos with .txt captions beside them, in aspect buckets for SDXL, with four variants of each.
apiVersion: stoker.dev/v1alpha1
kind: EncodeJob
metadata:
  name: photos
spec:
  workers:
    gpusPerNode: 1
    volumes:
      - {claimName: datasets, mountPath: /data}
  source:
    path: photos
    exclude: ["rejects/*"]
    caption: {prefix: "sks style, "}
  model:
    path: stabilityai/stable-diffusion-xl-base-1.0
  size: {resolution: 1024, minSource: 768, crops: 2, flip: true}
  output:
    path: encoded/photos
