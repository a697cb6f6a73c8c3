# Generated from the models in stoker_api by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainjobs.stoker.dev
spec:
  group: stoker.dev
  scope: Namespaced
  names:
    kind: TrainJob
    plural: trainjobs
    singular: trainjob
    shortNames:
    - trjob
    categories:
    - stoker
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Progress
      type: integer
      jsonPath: .status.progress.percent
    - name: Rate
      type: string
      jsonPath: .status.progress.rate
    - name: ETA
      type: string
      jsonPath: .status.progress.eta
    - name: Nodes
      type: integer
      jsonPath: .spec.workers.nodes
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Reason
      type: string
      jsonPath: .status.reason
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Trains a seq2seq or diffusion model, or runs your own training script.
        properties:
          apiVersion:
            type: string
          metadata:
            type: object
          kind:
            type: string
          spec:
            description: What to train, on which data, and where to put it.
            properties:
              workers:
                description: The machines that run the job.
                properties:
                  nodes:
                    default: 1
                    description: How many pods to run. Changing it resizes a running job.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  minNodes:
                    minimum: 1
                    type: integer
                    description: Start and go on with as few pods as this, and grow when more can be had.
                  gpusPerNode:
                    default: 0
                    description: GPUs for each pod.
                    maximum: 64
                    minimum: 0
                    type: integer
                  processesPerNode:
                    maximum: 256
                    minimum: 1
                    type: integer
                    description: Processes in each pod. By default one for each GPU, or one without GPUs.
                  device:
                    default: auto
                    description: What to compute on. `auto` is `cuda` when gpusPerNode is above 0, and
                      `cpu` otherwise.
                    enum:
                    - auto
                    - cpu
                    - cuda
                    type: string
                  volumes:
                    description: Storage for the workers. Relative paths start at the first one's mountPath.
                    items:
                      description: Storage mounted in every worker.
                      properties:
                        claimName:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: A PersistentVolumeClaim in the job's namespace.
                        hostPath:
                          maxLength: 4096
                          minLength: 1
                          type: string
                          description: A folder on the node.
                        configMap:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: A ConfigMap in the job's namespace.
                        mountPath:
                          description: Where the workers see it.
                          maxLength: 4096
                          minLength: 1
                          pattern: ^/
                          type: string
                        subPath:
                          maxLength: 4096
                          minLength: 1
                          type: string
                          description: Mount only this folder of it.
                        readOnly:
                          default: false
                          description: Mount it read-only.
                          type: boolean
                      required:
                      - mountPath
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of claimName, hostPath and configMap
                        rule: '[has(self.claimName), has(self.hostPath), has(self.configMap)].filter(given,
                          given).size() == 1'
                    maxItems: 64
                    type: array
                    x-kubernetes-validations:
                    - message: two volumes have the same mountPath
                      rule: self.all(one, self.exists_one(other, other.mountPath == one.mountPath))
                  env:
                    description: Environment variables, as on a container.
                    items:
                      description: An environment variable, as on a container.
                      properties:
                        name:
                          description: Its name.
                          maxLength: 253
                          minLength: 1
                          pattern: ^[ -<>-~]+$
                          type: string
                        value:
                          type: string
                          description: 'Its value, which must be text: quote numbers.'
                        valueFrom:
                          type: object
                          description: 'Where its value comes from, such as `secretKeyRef: {name: huggingface,
                            key: token}`.'
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - message: set value or valueFrom, not both
                        rule: '!(has(self.value) && has(self.valueFrom))'
                    maxItems: 1024
                    type: array
                  envFrom:
                    description: Secrets and ConfigMaps to take variables from, as on a container.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  image:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: The pods' image. By default the operator's worker image.
                  resourcesPerNode:
                    description: CPU, memory and other resources for each pod.
                    properties:
                      requests:
                        type: object
                        description: 'What the scheduler reserves: `{cpu: 16, memory: 64Gi}`.'
                        x-kubernetes-preserve-unknown-fields: true
                      limits:
                        type: object
                        description: What the pod may use at most.
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  serviceAccountName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The pods' service account. They get no API token unless podTemplate asks
                      for one.
                  securityContext:
                    type: object
                    description: Merged over the pod's security context, which runs as user and group
                      1000.
                    x-kubernetes-preserve-unknown-fields: true
                  podTemplate:
                    description: A strategic merge over the generated pod, whose container is named `worker`.
                    properties:
                      metadata:
                        description: Labels and annotations for the pods.
                        properties:
                          labels:
                            type: object
                            description: Labels for the pods, other than Stoker's own.
                            x-kubernetes-preserve-unknown-fields: true
                          annotations:
                            type: object
                            description: Annotations for the pods, other than Stoker's own.
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                      spec:
                        type: object
                        description: Any fields of a pod's spec, such as nodeSelector, tolerations or
                          volumes.
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  ports:
                    description: The ports that the pods listen on.
                    properties:
                      metrics:
                        default: 9480
                        description: Where Prometheus and the operator read progress.
                        maximum: 65535
                        minimum: 1024
                        type: integer
                      rendezvous:
                        default: 29500
                        description: The first of 16 ports on which the ranks meet. Each attempt takes
                          the next.
                        maximum: 65500
                        minimum: 1024
                        type: integer
                    type: object
                    default:
                      metrics: 9480
                      rendezvous: 29500
                type: object
                x-kubernetes-validations:
                - message: minNodes must not be above nodes
                  rule: '!has(self.minNodes) || self.minNodes <= self.nodes'
                default:
                  nodes: 1
                  gpusPerNode: 0
                  device: auto
                  ports:
                    metrics: 9480
                    rendezvous: 29500
              backoffLimit:
                default: 6
                description: How many crashes in a row the job survives. Evictions do not count; progress
                  resets it.
                minimum: 0
                type: integer
              suspend:
                default: false
                description: Save, and give up every pod until this is false again.
                type: boolean
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: Save and fail this long after the job started or was last resumed.
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: Delete the job and its pods this long after it ends. Its output stays.
              stallTimeoutSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: Restart when a step takes longer. By default 600, and never for your own
                  script.
              terminationGracePeriodSeconds:
                default: 300
                description: How long the workers may take to save when they are told to stop.
                maximum: 2147483647
                minimum: 0
                type: integer
              seq2seq:
                description: Fine-tune an encoder-decoder text model.
                properties:
                  model:
                    description: A hub id or a folder that AutoModelForSeq2SeqLM loads, with its tokenizer.
                    maxLength: 4096
                    minLength: 1
                    type: string
                  train:
                    description: 'The training pairs: a JSON Lines, JSON, CSV, TSV or Parquet file, gzipped
                      or not, or a pattern such as `data/train-*.parquet`. On a volume, or at an s3://,
                      gs://, az:// or hf://datasets/ address.'
                    maxLength: 4096
                    minLength: 1
                    type: string
                  validation:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: The pairs to evaluate on, named as `train` is.
                  validationFraction:
                    exclusiveMaximum: true
                    exclusiveMinimum: true
                    type: number
                    description: Evaluate on this share of the training pairs instead, and do not train
                      on them.
                    minimum: 0
                    maximum: 1
                  columnNames:
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 256
                    minItems: 2
                    type: array
                    description: 'For CSV and TSV files without a header row: a name for each column,
                      in order, such as `[source, target]`. Their first line is then a pair.'
                  sourceColumn:
                    default: source
                    description: 'The column with the model''s input. Dots reach into nested columns:
                      `translation.en`.'
                    maxLength: 253
                    minLength: 1
                    type: string
                  targetColumn:
                    default: target
                    description: The column with the text that the model should write.
                    maxLength: 253
                    minLength: 1
                    type: string
                  prefix:
                    default: ''
                    description: 'Put before every source, such as `summarize: `.'
                    maxLength: 4096
                    type: string
                  sourceLanguage:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: 'For mBART, M2M100 and NLLB: the sources'' language code, such as `en_XX`.'
                  targetLanguage:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: 'For mBART, M2M100 and NLLB: the targets'' language code.'
                  maxSourceLength:
                    maximum: 1000000
                    minimum: 4
                    type: integer
                    description: Cut longer sources to this many tokens. By default 1024, or the model's
                      limit if lower.
                  maxTargetLength:
                    maximum: 1000000
                    minimum: 4
                    type: integer
                    description: Cut longer targets to this many tokens. By default 1024, or the model's
                      limit if lower.
                  dropout:
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    description: Replaces the model's dropout rate. 0 turns every kind of dropout in the
                      model off.
                    maximum: 1
                  labelSmoothing:
                    default: 0.0
                    description: The share of each target's probability that is spread over the vocabulary.
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    maximum: 1
                  lora:
                    description: Train adapters instead of the whole model.
                    properties:
                      rank:
                        default: 16
                        description: The adapters' rank.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      alpha:
                        exclusiveMinimum: true
                        type: number
                        description: The adapters are scaled by alpha / rank. By default the rank, for
                          a scale of 1.
                        minimum: 0
                      dropout:
                        default: 0.0
                        description: Dropout on the adapters' input.
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        maximum: 1
                      targetModules:
                        items:
                          maxLength: 253
                          minLength: 1
                          type: string
                        maxItems: 256
                        minItems: 1
                        type: array
                        description: The layers to adapt, by the end of their names. By default the usual
                          ones for the model.
                    type: object
                  trustRemoteCode:
                    default: false
                    description: Run the Python code that comes with the model.
                    type: boolean
                required:
                - model
                - train
                type: object
                x-kubernetes-validations:
                - message: set validation or validationFraction, not both
                  rule: '!(has(self.validation) && has(self.validationFraction))'
                - message: set both sourceLanguage and targetLanguage, or neither
                  rule: has(self.sourceLanguage) == has(self.targetLanguage)
                - message: cannot be changed, since it defines the job's result
                  rule: self == oldSelf
              diffusion:
                description: Train a diffusion model on encoded datasets.
                properties:
                  model:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: A diffusers pipeline (a hub id or a folder), or one file of denoiser
                      weights. Without a pipeline, the family, the VAE and the text encoders are those
                      that encoded the datasets.
                  revision:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The branch, tag or commit of `model` on the hub. Defaults to main as
                      the job starts.
                  expert:
                    enum:
                    - both
                    - high
                    - low
                    type: string
                    description: 'For a model with one denoiser for high noise levels and one for low:
                      which to train. Defaults to those that `model` names, so to both for a pipeline.'
                  config:
                    type: object
                    description: The denoiser's config, as in its config.json. Without `model` it is trained
                      from scratch.
                    x-kubernetes-preserve-unknown-fields: true
                  scheduler:
                    type: object
                    description: Entries that replace those of the scheduler's config, such as prediction_type
                      or _class_name. They set the objective and the sampler.
                    x-kubernetes-preserve-unknown-fields: true
                  datasets:
                    description: What to train on. An epoch trains every sample of every dataset, whatever
                      its shape.
                    items:
                      description: The output of an EncodeJob.
                      properties:
                        path:
                          maxLength: 4096
                          minLength: 1
                          type: string
                          description: The `output.path` of a finished EncodeJob.
                        encodeJob:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: An EncodeJob in this namespace. Training waits for it, holding
                            no GPU.
                        stream:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The stream to learn, when the dataset has several.
                        conditionStream:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: 'For image-to-video models: the stream that the model is given,
                            whole.'
                        repeats:
                          default: 1
                          description: How many times an epoch trains each sample.
                          maximum: 10000
                          minimum: 1
                          type: integer
                        weight:
                          exclusiveMinimum: true
                          type: number
                          description: Scales these samples' loss, as for pictures that only preserve
                            what the model knew. Defaults to 1.
                          minimum: 0
                      type: object
                      x-kubernetes-validations:
                      - message: set one of path and encodeJob
                        rule: has(self.path) != has(self.encodeJob)
                    maxItems: 64
                    minItems: 1
                    type: array
                  validationFraction:
                    default: 0.0
                    description: The share of the samples that is held out, for a loss at fixed noise.
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    maximum: 1
                  lora:
                    description: Train a LoRA. Without it the whole denoiser is trained.
                    properties:
                      rank:
                        default: 16
                        description: The adapters' rank.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      alpha:
                        exclusiveMinimum: true
                        type: number
                        description: The adapters are scaled by alpha / rank. By default the rank, for
                          a scale of 1.
                        minimum: 0
                      dropout:
                        default: 0.0
                        description: Dropout on the adapters' input.
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        maximum: 1
                      targetModules:
                        items:
                          maxLength: 253
                          minLength: 1
                          type: string
                        maxItems: 256
                        minItems: 1
                        type: array
                        description: The layers to adapt, by the end of their names. By default the usual
                          ones for the model.
                      kind:
                        enum:
                        - lora
                        - lokr
                        type: string
                        description: '`lora`, the default, or `lokr`, which changes a weight by the Kronecker
                          product of a small matrix and a larger one of `rank`.'
                      factor:
                        maximum: 4096
                        minimum: 2
                        type: integer
                        description: 'For `lokr`: the most rows and columns of the small matrix. A lower
                          one, such as 8, gives a larger file that can learn more. By default the two
                          matrices are about as large.'
                      startFrom:
                        maxLength: 4096
                        minLength: 1
                        type: string
                        description: A LoRA to go on from, in any layout that diffusers reads, or a LoKr.
                          Its kind, layers, ranks and scales stand in place of the other fields.
                    type: object
                    x-kubernetes-validations:
                    - message: 'factor needs kind: lokr'
                      rule: '!has(self.factor) || (has(self.kind) && self.kind == ''lokr'')'
                  helperLora:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: A frozen LoRA that is on in training, and off in sampling and in the
                      export. It lets a distilled model train without losing its distillation.
                  base:
                    description: Makes the frozen model smaller.
                    properties:
                      precision:
                        default: auto
                        description: auto is bf16 on GPUs that have it, and fp32 elsewhere. fp8 stores
                          the blocks in 8 bits, on any GPU, and turns gradient checkpointing on.
                        enum:
                        - auto
                        - fp32
                        - bf16
                        - fp8
                        type: string
                      offload:
                        default: false
                        description: Keep the frozen blocks in host memory, and copy each layer to the
                          GPU as it is used. It turns gradient checkpointing on.
                        type: boolean
                    type: object
                  timesteps:
                    description: How noise levels are drawn.
                    properties:
                      sampling:
                        default: auto
                        description: auto is logitNormal for flow models, and uniform for the others.
                        enum:
                        - auto
                        - uniform
                        - logitNormal
                        type: string
                      logitMean:
                        default: 0.0
                        description: The mean of logitNormal, before the sigmoid. Higher means noisier.
                        type: number
                      logitStd:
                        default: 1.0
                        description: The deviation of logitNormal, before the sigmoid.
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      shift:
                        exclusiveMinimum: true
                        type: number
                        description: "Moves a level s to shift \xD7 s / (1 + (shift - 1) \xD7 s). Defaults\
                          \ to the scheduler's own shift, which for some models grows with the picture."
                        minimum: 0
                      min:
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        description: The least noise level that is trained, after the shift. 0 is a clean
                          picture.
                        maximum: 1
                      max:
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        description: The most noise that is trained, after the shift. 1 is pure noise.
                        minimum: 0
                    type: object
                    x-kubernetes-validations:
                    - message: min must be below max
                      rule: '!has(self.min) || !has(self.max) || self.min < self.max'
                    default:
                      sampling: auto
                      logitMean: 0.0
                      logitStd: 1.0
                  captionDropout:
                    default: 0.0
                    description: The chance that a sample is trained with the empty caption.
                    maximum: 1
                    minimum: 0
                    type: number
                  minSnrGamma:
                    exclusiveMinimum: true
                    type: number
                    description: Weigh the loss by min-SNR with this limit; 5 is usual.
                    minimum: 0
                  guidance:
                    default: 1.0
                    description: 'For models with a guidance input: its value in training.'
                    minimum: 0
                    type: number
                  compile:
                    default: true
                    description: 'On GPUs, compile a transformer''s blocks: a slower start, for faster
                      steps.'
                    type: boolean
                required:
                - datasets
                type: object
                x-kubernetes-validations:
                - message: set model, or config to train from scratch
                  rule: has(self.model) || has(self.config)
                - message: lora needs a model to adapt
                  rule: has(self.model) || !has(self.lora)
                - message: base is the frozen model under a lora
                  rule: has(self.lora) || !has(self.base)
                - message: helperLora goes with a lora
                  rule: has(self.lora) || !has(self.helperLora)
                - message: cannot be changed, since it defines the job's result
                  rule: self == oldSelf
              custom:
                description: Run your own training script.
                properties:
                  command:
                    description: The program and its arguments. No shell reads them.
                    items:
                      maxLength: 65536
                      type: string
                    maxItems: 256
                    minItems: 1
                    type: array
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                  launch:
                    default: perProcess
                    description: '`perProcess` runs the command once for each process, with RANK, WORLD_SIZE
                      and the rest of torchrun''s variables. `perNode` runs it once in each pod, with
                      the PET_* variables that torchrun reads.'
                    enum:
                    - perProcess
                    - perNode
                    type: string
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                required:
                - command
                type: object
                x-kubernetes-validations:
                - message: 'command starts a launcher, which would run once for each process: set launch
                    to perNode, or name the script itself'
                  rule: self.launch == 'perNode' || !(self.command[0].matches('(^|/)(torchrun|accelerate|deepspeed|mpirun)$')
                    || self.command.exists(word, word in ['torch.distributed.run', 'torch.distributed.launch'])
                    || (size(self.command) > 2 && self.command[0].endsWith('sh') && self.command[2].matches('(^|[^-_.A-Za-z0-9])(torchrun|accelerate
                    launch) ')))
              training:
                description: The optimiser, the batch and the length of training.
                properties:
                  globalBatchSize:
                    default: 8
                    description: The samples in one step, over all processes. An epoch's last step may
                      have fewer.
                    maximum: 1000000
                    minimum: 1
                    type: integer
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                  microBatchSize:
                    minimum: 1
                    type: integer
                    description: The most samples in one forward pass. By default as many as fit. It leaves
                      steps alone.
                  steps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Train for this many steps.
                  epochs:
                    maximum: 1000000
                    minimum: 1
                    type: integer
                    description: Train for this many passes over the data. Without steps or epochs, one
                      pass, or for diffusion 1,000 steps if that is longer.
                  learningRate:
                    description: The rate at the end of the warm-up, by default 1e-4. With `prodigy` it
                      multiplies the rate that the optimiser finds, and is 1 by default.
                    minimum: 0
                    type: number
                    x-kubernetes-validations:
                    - message: 'must be at most 1: a usual rate is 1e-4, with a minus sign'
                      rule: self <= 1.0
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                  schedule:
                    enum:
                    - linear
                    - cosine
                    - constant
                    - inverseSqrt
                    type: string
                    description: How the rate falls after the warm-up. By default linear for seq2seq,
                      and otherwise constant.
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                  warmupSteps:
                    minimum: 0
                    type: integer
                    description: Raise the rate from 0 over this many steps.
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                  warmupRatio:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: Raise the rate from 0 over this share of all steps.
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                  optimizer:
                    default: adamw
                    description: For its state, `adamw8bit` needs a quarter of `adamw`'s memory, and `adafactor`
                      almost none. `prodigy` finds its own rate, and needs twice `adamw`'s.
                    enum:
                    - adamw
                    - adamw8bit
                    - adafactor
                    - prodigy
                    type: string
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                  beta1:
                    default: 0.9
                    description: The decay of the mean gradient, in AdamW and Prodigy.
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                    maximum: 1
                  beta2:
                    default: 0.999
                    description: The decay of the mean squared gradient, in AdamW and Prodigy.
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                    maximum: 1
                  epsilon:
                    default: 1.0e-08
                    description: The guard against division by zero, in AdamW and Prodigy.
                    exclusiveMinimum: true
                    type: number
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                    minimum: 0
                  weightDecay:
                    default: 0.0
                    description: Decoupled weight decay, on all but biases and norms.
                    minimum: 0
                    type: number
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                  maxGradNorm:
                    default: 1.0
                    description: Clip the gradient to this norm. 0 turns clipping off.
                    minimum: 0
                    type: number
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                  emaDecay:
                    exclusiveMaximum: true
                    exclusiveMinimum: true
                    type: number
                    description: Keep a moving average of the weights, such as 0.999, and evaluate and
                      export that.
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                    minimum: 0
                    maximum: 1
                  precision:
                    default: auto
                    description: What to compute in; trained weights stay in fp32. `auto` is bf16 on the
                      GPUs that have it. fp16 is not offered, since T5 overflows in it.
                    enum:
                    - auto
                    - bf16
                    - fp32
                    type: string
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                  parallelism:
                    default: ddp
                    description: '`ddp` keeps the whole model on every GPU. `fsdp` shares it out, with
                      its optimiser state.'
                    enum:
                    - ddp
                    - fsdp
                    type: string
                  gradientCheckpointing:
                    default: false
                    description: 'Compute activations twice instead of keeping them: slower, in much less
                      memory.'
                    type: boolean
                  seed:
                    default: 0
                    description: Decides the order of the samples and everything else that is random.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                  startFrom:
                    description: Begin with the weights that another run trained, whole or as a LoRA,
                      but with a new optimiser and at step 0. The model and the `lora` section must fit
                      that run's.
                    properties:
                      path:
                        description: That run's `output.path`. It is only read, and only until this run's
                          first checkpoint.
                        maxLength: 4096
                        minLength: 1
                        type: string
                      step:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: A step under its checkpoints/ or exports/. Defaults to its latest
                          checkpoint.
                    required:
                    - path
                    type: object
                    x-kubernetes-validations:
                    - message: cannot be changed, since it defines the job's result
                      rule: self == oldSelf
                  allowDataChange:
                    default: false
                    description: Let the run in `output.path` go on although samples were added, removed
                      or changed. It keeps its step, optimiser and history, and begins a new epoch.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: set steps or epochs, not both
                  rule: '!(has(self.steps) && has(self.epochs))'
                - message: set warmupSteps or warmupRatio, not both
                  rule: '!(has(self.warmupSteps) && has(self.warmupRatio))'
                - message: learningRate times weightDecay must be below 1, or each step would wipe the
                    weights
                  rule: '(has(self.learningRate) ? self.learningRate : self.optimizer == ''prodigy'' ?
                    1.0 : 0.0001) * self.weightDecay < 1.0'
                - message: 'prodigy finds its own rate, and learningRate multiplies it, so one below 0.1
                    would train almost nothing: remove learningRate, or set it between 0.1 and 1'
                  rule: self.optimizer != 'prodigy' || !has(self.learningRate) || self.learningRate ==
                    0.0 || self.learningRate >= 0.1
                - rule: has(self.learningRate) == has(oldSelf.learningRate)
                  message: learningRate cannot be changed, since it defines the job's result
                - rule: has(self.schedule) == has(oldSelf.schedule)
                  message: schedule cannot be changed, since it defines the job's result
                - rule: has(self.warmupSteps) == has(oldSelf.warmupSteps)
                  message: warmupSteps cannot be changed, since it defines the job's result
                - rule: has(self.warmupRatio) == has(oldSelf.warmupRatio)
                  message: warmupRatio cannot be changed, since it defines the job's result
                - rule: has(self.emaDecay) == has(oldSelf.emaDecay)
                  message: emaDecay cannot be changed, since it defines the job's result
                - rule: has(self.startFrom) == has(oldSelf.startFrom)
                  message: startFrom cannot be changed, since it defines the job's result
                default:
                  globalBatchSize: 8
                  optimizer: adamw
                  beta1: 0.9
                  beta2: 0.999
                  epsilon: 1.0e-08
                  weightDecay: 0.0
                  maxGradNorm: 1.0
                  precision: auto
                  parallelism: ddp
                  gradientCheckpointing: false
                  seed: 0
                  allowDataChange: false
              evaluation:
                description: When and how to evaluate.
                properties:
                  everySteps:
                    minimum: 1
                    type: integer
                    description: Evaluate after this many steps.
                  everyEpochs:
                    minimum: 1
                    type: integer
                    description: Evaluate after this many epochs.
                  metric:
                    enum:
                    - loss
                    - bleu
                    - chrf
                    - rouge1
                    - rouge2
                    - rougeL
                    - rougeLsum
                    - exactMatch
                    type: string
                    description: The score that picks the model to export. By default `loss` for seq2seq;
                      a diffusion job exports its last step.
                  patience:
                    minimum: 1
                    type: integer
                    description: Stop after this many evaluations in a row without a better score.
                  verdictDelaySteps:
                    default: 20
                    description: Training goes on while texts are scored, so an early stop lands this
                      many steps after its evaluation, and at the latest on the next evaluation's step.
                    minimum: 0
                    type: integer
                  generate:
                    default: false
                    description: 'For seq2seq: generate and score texts even when the metric is `loss`.'
                    type: boolean
                  beams:
                    default: 1
                    description: 'For seq2seq: the width of the beam search. 1 is greedy.'
                    maximum: 64
                    minimum: 1
                    type: integer
                  maxNewTokens:
                    maximum: 1000000
                    minimum: 1
                    type: integer
                    description: 'For seq2seq: the longest text to generate. By default a quarter above
                      the longest target.'
                  prompts:
                    items:
                      description: A picture or video that every evaluation samples, from the same noise.
                      properties:
                        text:
                          description: The caption.
                          maxLength: 8192
                          type: string
                        negative:
                          maxLength: 8192
                          type: string
                          description: What guidance steers away from. Defaults to the empty caption.
                        width:
                          maximum: 8192
                          minimum: 8
                          type: integer
                          description: In pixels. Defaults to that of the datasets' most common shape.
                        height:
                          maximum: 8192
                          minimum: 8
                          type: integer
                          description: In pixels. Defaults to that of the datasets' most common shape.
                        frames:
                          maximum: 1025
                          minimum: 1
                          type: integer
                          description: 'For video: 1, 5, 9 and so on. Defaults to that of the datasets''
                            most common shape.'
                        fps:
                          maximum: 240
                          minimum: 1
                          type: integer
                          description: The frame rate of the video. Defaults to the model's own.
                        steps:
                          default: 25
                          description: The number of denoising steps.
                          maximum: 1000
                          minimum: 1
                          type: integer
                        guidance:
                          minimum: 0
                          type: number
                          description: The guidance scale; 1 turns it off. Defaults to that of the family's
                            pipeline.
                        seed:
                          minimum: 0
                          type: integer
                          description: The seed of the noise. Defaults to the prompt's place in the list,
                            from 0.
                        image:
                          maxLength: 4096
                          minLength: 1
                          type: string
                          description: 'For image-to-video models: the first frame, or with `conditionStream`
                            the clip.'
                        lastImage:
                          maxLength: 4096
                          minLength: 1
                          type: string
                          description: 'For a model trained with firstAndLastFrame: the last frame.'
                        references:
                          items:
                            maxLength: 4096
                            minLength: 1
                            type: string
                          maxItems: 8
                          minItems: 1
                          type: array
                          description: 'For editing models: the pictures that the model is given. Without
                            `width` and `height`, the result has the shape of the first.'
                      required:
                      - text
                      type: object
                    maxItems: 256
                    type: array
                    description: 'For diffusion: what to sample at each evaluation.'
                type: object
                x-kubernetes-validations:
                - message: set everySteps or everyEpochs, not both
                  rule: '!(has(self.everySteps) && has(self.everyEpochs))'
                - message: cannot be changed, since it defines the job's result
                  rule: self == oldSelf
                default:
                  verdictDelaySteps: 20
                  generate: false
                  beams: 1
              checkpoint:
                description: When to save.
                properties:
                  everySteps:
                    minimum: 1
                    type: integer
                    description: Save after this many steps.
                  everyEpochs:
                    minimum: 1
                    type: integer
                    description: Save after this many epochs.
                  everyMinutes:
                    default: 10
                    description: Save when the last checkpoint is this old.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  keep:
                    default: 2
                    description: How many of the newest checkpoints to keep. The best one is kept besides.
                    minimum: 1
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: set everySteps or everyEpochs, not both
                  rule: '!(has(self.everySteps) && has(self.everyEpochs))'
                default:
                  everyMinutes: 10
                  keep: 2
              output:
                description: Where the results go. Your own script needs none.
                properties:
                  path:
                    description: A folder, or an s3://, gs:// or az:// address, for model/, checkpoints/,
                      samples/ and history.jsonl. A job resumes from the checkpoints that it finds there.
                    maxLength: 4096
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - message: 'cannot be on the hub, which is only read: give a folder, s3://, gs://
                        or az://'
                      rule: '!self.startsWith(''hf://'')'
                required:
                - path
                type: object
                x-kubernetes-validations:
                - message: cannot be changed, since it defines the job's result
                  rule: self == oldSelf
            type: object
            x-kubernetes-validations:
            - message: set exactly one of seq2seq, diffusion and custom
              rule: '[has(self.seq2seq), has(self.diffusion), has(self.custom)].filter(given, given).size()
                == 1'
            - message: output.path is required
              rule: has(self.custom) || has(self.output)
            - message: evaluation.prompts is for diffusion jobs
              rule: has(self.diffusion) || !has(self.evaluation.prompts)
            - message: evaluation.metric must be loss, unless the job is seq2seq
              rule: has(self.seq2seq) || !has(self.evaluation.metric) || self.evaluation.metric == 'loss'
            - message: evaluation needs seq2seq.validation or seq2seq.validationFraction
              rule: '!has(self.seq2seq) || has(self.seq2seq.validation) || has(self.seq2seq.validationFraction)
                || !(has(self.evaluation.metric) || has(self.evaluation.patience) || has(self.evaluation.everySteps)
                || has(self.evaluation.everyEpochs))'
            - message: evaluation.patience needs evaluation.everySteps or evaluation.everyEpochs
              rule: '!has(self.evaluation.patience) || has(self.evaluation.everySteps) || has(self.evaluation.everyEpochs)'
            - rule: has(self.seq2seq) == has(oldSelf.seq2seq)
              message: seq2seq cannot be changed, since it defines the job's result
            - rule: has(self.diffusion) == has(oldSelf.diffusion)
              message: diffusion cannot be changed, since it defines the job's result
            - rule: has(self.output) == has(oldSelf.output)
              message: output cannot be changed, since it defines the job's result
          status:
            description: The state of the job, written by the operator.
            properties:
              phase:
                enum:
                - Pending
                - Running
                - Suspended
                - Succeeded
                - Failed
                type: string
                description: Where the job is in its life.
              reason:
                type: string
                description: Why, in one word.
              message:
                type: string
                description: What the job is doing or waiting for, or why it failed.
              conditions:
                description: Complete, Failed and Suspended, for `kubectl wait`.
                items:
                  description: As on a batch Job.
                  properties:
                    type:
                      description: What the condition is about.
                      enum:
                      - Complete
                      - Failed
                      - Suspended
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, for people.
                      type: string
                    lastTransitionTime:
                      description: When it last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
              observedGeneration:
                type: integer
                description: The generation of the spec that this status answers.
              startTime:
                type: string
                description: When the job started, or was last resumed.
                format: date-time
              completionTime:
                type: string
                description: When it succeeded or failed.
                format: date-time
              nodes:
                default: 0
                description: How many pods are working now.
                type: integer
              restarts:
                default: 0
                description: How often a fault made the workers start again.
                type: integer
              lastFault:
                description: The first cause of the latest restart.
                properties:
                  reason:
                    description: The cause, in one word.
                    type: string
                  message:
                    description: The rank, the node and the error.
                    type: string
                  time:
                    description: When the operator saw it.
                    format: date-time
                    type: string
                required:
                - reason
                - message
                - time
                type: object
              progress:
                description: How far the job is.
                properties:
                  done:
                    default: 0
                    description: Samples or steps finished.
                    type: integer
                  total:
                    type: integer
                    description: Samples or steps in all.
                  percent:
                    type: integer
                    description: The share that is done.
                  rate:
                    type: string
                    description: Samples or steps a second, lately.
                  eta:
                    type: string
                    description: The time left at that rate.
                type: object
              run:
                description: The operator's own records.
                properties:
                  attempt:
                    default: 0
                    description: How often the processes were started.
                    type: integer
                  members:
                    description: The pods of the latest attempt, by node rank.
                    items:
                      description: A pod in an attempt.
                      properties:
                        pod:
                          description: The pod's name.
                          type: string
                        uid:
                          description: The pod's UID.
                          type: string
                        node:
                          description: The node that it runs on.
                          type: string
                      required:
                      - pod
                      - uid
                      - node
                      type: object
                    type: array
                  active:
                    default: false
                    description: Whether that attempt is still going.
                    type: boolean
                  attemptTime:
                    default: 0
                    description: When it began, in Unix time.
                    type: number
                  leaderIp:
                    default: ''
                    description: The address of its first pod.
                    type: string
                  handover:
                    default: kill
                    description: How running processes are ended, to make way for the next attempt.
                    enum:
                    - save
                    - kill
                    - dump
                    type: string
                  content:
                    default: ''
                    description: A digest of the spec that the attempt was given.
                    type: string
                  pods:
                    description: The pods that should exist.
                    items:
                      type: string
                    type: array
                  serial:
                    default: 0
                    description: How many pod names were issued.
                    type: integer
                  group:
                    default: ''
                    description: The Kueue pod group that those pods form.
                    type: string
                  failures:
                    default: 0
                    description: Crashes since the last lasting progress.
                    type: integer
                  saved:
                    default: 0
                    description: The furthest progress that a crash cannot undo.
                    type: integer
                  notBefore:
                    default: 0
                    description: The end of the back-off, in Unix time.
                    type: number
                  waitingSince:
                    type: number
                    description: Since when some pods have been ready and others not, in Unix time.
                  strikes:
                    default: {}
                    description: Failures by node. A node with three is avoided.
                    type: object
                    additionalProperties:
                      type: integer
                  datasets:
                    default: {}
                    description: Where the output of each awaited EncodeJob lies.
                    type: object
                    additionalProperties:
                      type: string
                type: object
                default:
                  attempt: 0
                  active: false
                  attemptTime: 0
                  leaderIp: ''
                  handover: kill
                  content: ''
                  serial: 0
                  group: ''
                  failures: 0
                  saved: 0
                  notBefore: 0
                  strikes: {}
                  datasets: {}
              metrics:
                type: object
                description: The latest loss, gradNorm and learningRate, and the latest scores, with evalLoss.
                additionalProperties:
                  type: number
              best:
                description: The best evaluation so far.
                properties:
                  step:
                    description: Its step.
                    type: integer
                  value:
                    description: Its score.
                    type: number
                required:
                - step
                - value
                type: object
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: 'metadata.name is too long for the job''s pods: use 47 characters at most'
          rule: size(self.metadata.name) <= 47
