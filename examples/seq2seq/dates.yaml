# Small enough for a laptop. From the repository's root: stoker run examples/seq2seq/dates.yaml
apiVersion: stoker.dev/v1alpha1
kind: TrainJob
metadata:
  name: dates
spec:
  seq2seq:
    model: google-t5/t5-small
    train: examples/seq2seq/dates.csv
    validationFraction: 0.2
    sourceColumn: written
    targetColumn: iso
    prefix: "date: "
  training: {globalBatchSize: 16, steps: 60, learningRate: 1e-3}
  evaluation: {everySteps: 30, metric: chrf}
  output:
    path: runs/dates
