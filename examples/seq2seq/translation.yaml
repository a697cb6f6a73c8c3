# Rows such as {"translation": {"en": "...", "ro": "..."}}. Stops early, and exports the best step.
apiVersion: stoker.dev/v1alpha1
kind: TrainJob
metadata:
  name: translation
spec:
  workers:
    nodes: 2
    minNodes: 1
    gpusPerNode: 1
    volumes:
      - {claimName: datasets, mountPath: /data}
  seq2seq:
    model: facebook/mbart-large-50
    train: pairs/train.jsonl
    validation: pairs/dev.jsonl
    sourceColumn: translation.en
    targetColumn: translation.ro
    sourceLanguage: en_XX
    targetLanguage: ro_RO
    maxSourceLength: 256
    maxTargetLength: 256
    labelSmoothing: 0.1
  training: {globalBatchSize: 64, epochs: 10, learningRate: 3e-5, warmupRatio: 0.05}
  evaluation: {everySteps: 500, metric: bleu, beams: 4, patience: 5}
  output:
    path: runs/translation
