# A LoRA for summaries, read from and written to S3. The Secret holds the AWS_* variables.
apiVersion: stoker.dev/v1alpha1
kind: TrainJob
metadata:
  name: summaries
spec:
  workers:
    gpusPerNode: 1
    envFrom:
      - secretRef: {name: s3}
  seq2seq:
    model: google/flan-t5-large
    train: s3://my-bucket/articles.parquet
    validationFraction: 0.01
    sourceColumn: article
    targetColumn: summary
    prefix: "summarize: "
    lora: {rank: 16}
  training: {globalBatchSize: 32, epochs: 3, learningRate: 5e-4, gradientCheckpointing: true}
  evaluation: {everyEpochs: 1, metric: rougeL}
  output:
    path: s3://my-bucket/runs/summaries
