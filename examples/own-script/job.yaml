# A Hugging Face Trainer script on two nodes. From this folder: stoker run job.yaml
# On a cluster, copy the folder to own-script/ on a volume, and add to `workers`:
#   volumes: [{claimName: datasets, mountPath: /data, subPath: own-script}]
apiVersion: stoker.dev/v1alpha1
kind: TrainJob
metadata:
  name: own-script
spec:
  workers:
    nodes: 2
  custom:
    command:
      - python
      - train.py
      - --model=google-t5/t5-small
      - --pairs=pairs.jsonl
      - --output_dir=runs/own-script
      - --max_steps=20
      - --use_cpu
