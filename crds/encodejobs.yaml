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
      priority: 0
    - name: Progress
      type: integer
      jsonPath: .status.progress.percent
      priority: 0
    - name: Rate
      type: string
      jsonPath: .status.progress.rate
      priority: 0
    - name: ETA
      type: string
      jsonPath: .status.progress.eta
      priority: 0
    - name: Nodes
      type: integer
      jsonPath: .spec.workers.nodes
      priority: 0
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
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
                  env:
                    description: Environment variables, as on a container.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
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
                    type: object
                    description: A strategic merge over the generated pod, whose container is named `worker`.
                    x-kubernetes-preserve-unknown-fields: true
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
                    default: {}
                type: object
                x-kubernetes-validations:
                - message: minNodes must not be above nodes
                  rule: '!has(self.minNodes) || self.minNodes <= self.nodes'
                default: {}
              backoffLimit:
                default: 3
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
            type: object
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
                default: {}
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
