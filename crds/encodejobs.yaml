# Generated from the models in stoker_api by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: encodejobs.stoker.dev
spec:
  group: stoker.dev
  scope: Namespaced
  names:
    kind: EncodeJob
    plural: encodejobs
    singular: encodejob
    shortNames:
    - encjob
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
        description: Encodes videos or images and their captions to VAE latents and text embeddings.
        properties:
          apiVersion:
            type: string
          metadata:
            type: object
          kind:
            type: string
          spec:
            description: What to encode, with which models, and where to put it.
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
              source:
                description: The media and their captions.
                properties:
                  path:
                    description: A folder, an s3://, gs:// or az:// prefix, or hf://datasets/OWNER/NAME[@revision][/path].
                      It holds media files, or tar or Parquet shards of them.
                    maxLength: 4096
                    minLength: 1
                    type: string
                  layout:
                    enum:
                    - folder
                    - kohya
                    - imagefolder
                    - fastvideo
                    - webdataset
                    - parquet
                    type: string
                    description: How the data is kept. By default it is found out, and a source that can
                      be read in two ways is refused.
                  metadata:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: 'A table with a row for each sample, relative to `path`: CSV, TSV, JSON,
                      JSON Lines or Parquet.'
                  include:
                    items:
                      maxLength: 4096
                      minLength: 1
                      type: string
                    maxItems: 64
                    minItems: 1
                    type: array
                    description: 'Take only the files whose paths under the source match one of these:
                      "train/*.mp4".'
                  exclude:
                    items:
                      maxLength: 4096
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
                    description: 'Leave out the files whose paths under the source match one of these:
                      "masks/*".'
                  id:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: A template for the sample's id. Defaults to the file's path under the
                      source.
                  file:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: A template for the media file's path. Defaults to the table's file_name,
                      file, path, video or image column.
                  streams:
                    maxProperties: 8
                    minProperties: 1
                    type: object
                    x-kubernetes-validations:
                    - message: a stream's name may hold only letters, digits, _ and -
                      rule: self.all(name, name.matches('^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$'))
                    description: 'Several media files for each sample: a template for each, by name. Every
                      stream gets its own dataset, with the same ids and shapes.'
                    additionalProperties:
                      maxLength: 4096
                      minLength: 1
                      type: string
                  references:
                    items:
                      maxLength: 4096
                      minLength: 1
                      type: string
                    maxItems: 8
                    minItems: 1
                    type: array
                    description: 'For editing models: a template for each picture that the model is given,
                      such as "before/{name}". Each keeps a shape of its own. A blank cell of a table
                      leaves that one out.'
                  mask:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: 'A template for a picture that says what counts in the loss: "masks/{stem}.png".
                      White counts, and black does not. A sample without one counts whole. Defaults to
                      OneTrainer''s NAME-masklabel.png beside the media file.'
                  caption:
                    description: Where each sample's caption comes from.
                    properties:
                      column:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: A column of the metadata table.
                      file:
                        maxLength: 4096
                        minLength: 1
                        type: string
                        description: 'A template for a text or JSON file''s path under the source: "captions/{stem}.txt".'
                      key:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The key that holds the caption in a JSON file; a.b for a nested one.
                          Without `file`, the .json file beside the media file is read.
                      text:
                        maxLength: 4096
                        type: string
                        description: One caption for every sample. It may be empty.
                      fileName:
                        default: false
                        description: Use the media file's name, without its extension and with spaces
                          for underscores.
                        type: boolean
                      prefix:
                        default: ''
                        description: Put before every caption exactly as given, so end it with a space
                          or ", ".
                        maxLength: 4096
                        type: string
                      missing:
                        default: skip
                        description: 'For a sample whose caption is absent or blank: skip it, count it
                          as failed, or encode it with the prefix alone.'
                        enum:
                        - skip
                        - fail
                        - empty
                        type: string
                      perLine:
                        default: false
                        description: Each line of a caption is a caption of its own, with the prefix.
                          They take turns over the epochs.
                        type: boolean
                      generate:
                        description: Caption the samples that have none.
                        properties:
                          model:
                            description: A hub id or a folder, of a model that transformers runs without
                              code of the model's own.
                            maxLength: 4096
                            minLength: 1
                            type: string
                          prompt:
                            maxLength: 4096
                            minLength: 1
                            type: string
                            description: What the model is asked. By default, to describe the sample in
                              one or two sentences.
                          maxTokens:
                            default: 128
                            description: The longest caption. One that is cut loses its unfinished sentence.
                            maximum: 2048
                            minimum: 1
                            type: integer
                        required:
                        - model
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - message: set only one of column, file, text and fileName
                      rule: '[has(self.column), has(self.file), has(self.text), self.fileName].filter(given,
                        given).size() <= 1'
                    default:
                      fileName: false
                      prefix: ''
                      missing: skip
                      perLine: false
                required:
                - path
                type: object
                x-kubernetes-validations:
                - message: set file or streams, not both
                  rule: '!has(self.file) || !has(self.streams)'
                - message: file needs a metadata table, or a layout with columns
                  rule: '!has(self.file) || has(self.metadata) || has(self.layout)'
                - message: streams needs a metadata table, or include to select one file of each sample
                  rule: '!has(self.streams) || has(self.metadata) || has(self.include) || has(self.layout)'
                - message: set references or streams, not both
                  rule: '!has(self.references) || !has(self.streams)'
                - message: references needs a metadata table, or include to select each sample's target
                  rule: '!has(self.references) || has(self.metadata) || has(self.include) || has(self.layout)'
                - message: caption.column needs a metadata table, or a layout with columns
                  rule: '!has(self.caption) || !has(self.caption.column) || has(self.metadata) || has(self.layout)'
                - message: caption.key goes only with caption.file
                  rule: '!has(self.caption) || !has(self.caption.key) || !(has(self.caption.column) ||
                    has(self.caption.text) || self.caption.fileName)'
                - message: metadata goes only with the layouts imagefolder and fastvideo
                  rule: '!has(self.layout) || !has(self.metadata) || self.layout == ''imagefolder'' ||
                    self.layout == ''fastvideo'''
                - message: cannot be changed, since it defines the job's result
                  rule: self == oldSelf
              model:
                description: The models that encode.
                properties:
                  path:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: A diffusers pipeline. The family and every part not named here are read
                      from it.
                  revision:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The branch, tag or commit of `path` on the hub. Defaults to main as the
                      job starts.
                  family:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The kind of model that the dataset will train, as the page on models
                      names it. Needed without `path`.
                  vae:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: 'The VAE: a diffusers model, a pipeline that holds one, or a single file.'
                  textEncoder:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: 'The text encoder: a transformers model, a pipeline that holds one, or
                      a single file.'
                  tokenizer:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: The text encoder's tokenizer. Defaults to the one that comes with it.
                  textEncoder2:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: The second text encoder, for a family that has two.
                  tokenizer2:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: The second text encoder's tokenizer. Defaults to the one that comes with
                      it.
                  imageEncoder:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: 'With `conditioning`: the CLIP vision model, if the model takes its features.'
                  conditioning:
                    enum:
                    - none
                    - firstFrame
                    - firstAndLastFrame
                    type: string
                    description: 'For image-to-video models: the frames that the model is given. Defaults
                      to what the pipeline at `path` takes, and to none without it.'
                  maxTokens:
                    maximum: 8192
                    minimum: 2
                    type: integer
                    description: Where a caption is cut. Defaults to where the family's pipeline cuts
                      it. CLIP always cuts at its own limit.
                  precision:
                    default: auto
                    description: The arithmetic. auto is bf16 on GPUs that have it, and fp32 elsewhere.
                      T5 overflows in fp16, so text is then encoded as with auto.
                    enum:
                    - auto
                    - fp32
                    - bf16
                    - fp16
                    type: string
                type: object
                x-kubernetes-validations:
                - message: set path to a diffusers pipeline, or set family, vae and textEncoder
                  rule: has(self.path) || (has(self.family) && has(self.vae) && has(self.textEncoder))
                - message: revision needs path
                  rule: '!has(self.revision) || has(self.path)'
                - message: cannot be changed, since it defines the job's result
                  rule: self == oldSelf
              size:
                description: The size of the encoded pictures.
                properties:
                  width:
                    maximum: 8192
                    minimum: 8
                    type: integer
                    description: A fixed width, in pixels.
                  height:
                    maximum: 8192
                    minimum: 8
                    type: integer
                    description: A fixed height, in pixels.
                  resolution:
                    maximum: 8192
                    minimum: 8
                    type: integer
                    description: Aspect buckets of about this many pixels squared. Without any size, the
                      model's own.
                  resolutions:
                    items:
                      maximum: 8192
                      minimum: 8
                      type: integer
                    maxItems: 8
                    minItems: 1
                    type: array
                    description: Several resolutions. Every sample is encoded at each, and trains at each
                      once an epoch.
                  multipleOf:
                    maximum: 512
                    minimum: 8
                    type: integer
                    description: A bucket's sides are multiples of this. Defaults to 32 for video and
                      64 for photos.
                  fit:
                    default: crop
                    description: 'How a picture of another shape is fitted: cropped at its centre, or
                      stretched.'
                    enum:
                    - crop
                    - stretch
                    type: string
                  minSource:
                    default: 0
                    description: Skip files whose shorter side has fewer pixels than this.
                    minimum: 0
                    type: integer
                  crops:
                    default: 1
                    description: 'Crops of each image: the centred one, then seeded ones of 85 to 95%
                      of its sides. Training takes one variant of an image each epoch.'
                    maximum: 16
                    minimum: 1
                    type: integer
                  flip:
                    default: false
                    description: Also encode each crop of an image mirrored.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: set both width and height
                  rule: has(self.width) == has(self.height)
                - message: set width and height, or resolution
                  rule: '!has(self.width) || !has(self.resolution)'
                - message: multipleOf is for aspect buckets
                  rule: '!has(self.width) || !has(self.multipleOf)'
                - message: set resolutions without resolution, width and height
                  rule: '!has(self.resolutions) || !(has(self.width) || has(self.resolution))'
                - message: cannot be changed, since it defines the job's result
                  rule: self == oldSelf
                default:
                  fit: crop
                  minSource: 0
                  crops: 1
                  flip: false
              video:
                description: Which frames of a video are encoded.
                properties:
                  frames:
                    maximum: 1025
                    minimum: 1
                    type: integer
                    x-kubernetes-validations:
                    - message: must be one more than a multiple of 4, such as 17, 49 or 81
                      rule: self % 4 == 1
                    description: Frames in each clip. Defaults to 81.
                  frameBuckets:
                    items:
                      maximum: 1025
                      minimum: 1
                      type: integer
                      x-kubernetes-validations:
                      - message: must be one more than a multiple of 4, such as 17, 49 or 81
                        rule: self % 4 == 1
                    maxItems: 32
                    minItems: 1
                    type: array
                    description: 'Several clip lengths: a video takes the longest that it fills.'
                  fps:
                    allOf:
                    - not:
                        enum:
                        - true
                        - false
                    - maxItems: 0
                      maxProperties: 0
                      minItems: 1
                      minProperties: 1
                    exclusiveMinimum: true
                    maximum: 1000
                    pattern: ^source$
                    x-kubernetes-preserve-unknown-fields: true
                    description: A rate to resample to, by timestamp, or `source` to take the frames as
                      they come. By default a video that is faster than the model is resampled to the
                      model's rate.
                    minimum: 0
                  window:
                    default: head
                    description: The first frames, the middle ones, frames spread from first to last,
                      or one clip after another.
                    enum:
                    - head
                    - center
                    - uniform
                    - chunk
                    type: string
                  maxChunks:
                    maximum: 256
                    minimum: 1
                    type: integer
                    description: Take only this many chunks of a video. Without it, a video of over 256
                      chunks fails.
                  short:
                    default: skip
                    description: 'For a video that fills no clip: skip it, or repeat its last frame.'
                    enum:
                    - skip
                    - repeatLast
                    type: string
                  untaggedColor:
                    default: bt601
                    description: The colour matrix of a video that names none. ffmpeg assumes bt601; most
                      HD is bt709.
                    enum:
                    - bt601
                    - bt709
                    type: string
                type: object
                x-kubernetes-validations:
                - message: set frames or frameBuckets
                  rule: '!has(self.frames) || !has(self.frameBuckets)'
                - message: a uniform window spans the whole video, so it takes no fps
                  rule: '!has(dyn(self).fps) || self.window != ''uniform'''
                - message: 'maxChunks needs window: chunk'
                  rule: '!has(self.maxChunks) || self.window == ''chunk'''
                - message: cannot be changed, since it defines the job's result
                  rule: self == oldSelf
                default:
                  window: head
                  short: skip
                  untaggedColor: bt601
              output:
                description: Where the dataset goes.
                properties:
                  path:
                    description: A folder, or an s3://, gs:// or az:// prefix. A later job with the same
                      path encodes only what changed.
                    maxLength: 4096
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - message: 'cannot be on the hub, which is only read: give a folder, s3://, gs://
                        or az://'
                      rule: '!self.startsWith(''hf://'')'
                  dtype:
                    default: auto
                    description: 'The stored tensors'' type. auto loses nothing: latents are float32,
                      and text embeddings keep the type that made them, except where FastVideo, which
                      reads only float32, may be the reader.'
                    enum:
                    - auto
                    - float32
                    - bfloat16
                    - float16
                    type: string
                required:
                - path
                type: object
                x-kubernetes-validations:
                - message: cannot be changed, since it defines the job's result
                  rule: self == oldSelf
              decoding:
                description: Limits on reading media.
                properties:
                  processes:
                    maximum: 128
                    minimum: 1
                    type: integer
                    description: Decoders for each worker process. Defaults to its share of the node's
                      CPUs.
                  timeoutSeconds:
                    default: 60
                    description: A file fails when its decoder makes no progress for this long.
                    minimum: 1
                    type: integer
                  maxPixels:
                    default: 128000000
                    description: A file fails, undecoded, when one of its pictures has more pixels than
                      this.
                    maximum: 2000000000
                    minimum: 1
                    type: integer
                type: object
                default:
                  timeoutSeconds: 60
                  maxPixels: 128000000
              maxFailures:
                x-kubernetes-int-or-string: true
                default: 1%
                description: With more failed samples than this count or percentage, the job encodes the
                  rest and then fails.
                x-kubernetes-validations:
                - message: must be a count, or a percentage such as "1%"
                  rule: 'type(self) == int ? self >= 0 : self.matches(''^([0-9]+|[0-9]+([.][0-9]+)?%)$'')'
              allowRemovals:
                default: false
                description: Let a rerun remove over half of the output's rows, which a half-mounted source
                  would do.
                type: boolean
            required:
            - source
            - model
            - output
            type: object
            x-kubernetes-validations:
            - message: size.crops and size.flip would move a target away from its source.references
              rule: '!has(self.source.references) || (self.size.crops == 1 && !self.size.flip)'
            - message: 'source.references are fitted to one size: set size.resolution, not size.resolutions'
              rule: '!has(self.source.references) || !has(self.size.resolutions)'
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
              samples:
                description: Samples by outcome. The output's report.jsonl names those skipped or failed.
                properties:
                  written:
                    default: 0
                    description: Encoded by this job.
                    type: integer
                  reused:
                    default: 0
                    description: Already in the output, and unchanged.
                    type: integer
                  skipped:
                    default: 0
                    description: Left out by the job's own rules.
                    type: integer
                  failed:
                    default: 0
                    description: Could not be encoded.
                    type: integer
                type: object
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: 'metadata.name is too long for the job''s pods: use 47 characters at most'
          rule: size(self.metadata.name) <= 47
