# NCCL over AWS's Elastic Fabric Adapter, on p5.48xlarge nodes. See docs/networking.md.
# The image must have libfabric and the aws-ofi-nccl plugin.
apiVersion: stoker.dev/v1alpha1
kind: TrainJob
metadata:
  name: over-efa
spec:
  workers:
    nodes: 4
    gpusPerNode: 8
    image: registry.example.com/team/trainer-efa:1.0
    volumes:
      - {claimName: datasets, mountPath: /data}
    resourcesPerNode:
      requests: {cpu: "96", memory: 1024Gi}
      limits:
        vpc.amazonaws.com/efa: 32        # every adapter of the node
        hugepages-2Mi: 5Gi
    env:
      - {name: FI_PROVIDER, value: efa}
    podTemplate:
      spec:
        nodeSelector:
          node.kubernetes.io/instance-type: p5.48xlarge
          topology.kubernetes.io/zone: us-east-1a   # EFA traffic stays within one zone
        # Takes the place of Stoker's own /dev/shm.
        volumes:
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 128Gi}
        containers:
          - name: worker
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
  custom:
    command: [python, train.py]
