# NCCL over InfiniBand or RoCE, on the nodes' own network. See docs/networking.md.
# The namespace must allow privileged pods.
apiVersion: stoker.dev/v1alpha1
kind: TrainJob
metadata:
  name: over-infiniband
spec:
  workers:
    nodes: 4
    gpusPerNode: 8
    volumes:
      - {claimName: datasets, mountPath: /data}
    resourcesPerNode:
      limits:
        rdma/rdma_shared_device_a: 1     # the name that your RDMA device plugin advertises
    env:
      - {name: NCCL_NET, value: IB}      # fail, rather than fall back to TCP
      - {name: NCCL_SOCKET_IFNAME, value: eth0}   # the nodes' interface, for the first handshake
      - {name: GLOO_SOCKET_IFNAME, value: eth0}
    # Two jobs that share a node's network need different ports.
    ports: {metrics: 9481, rendezvous: 29600}
    # Kubernetes gives an added capability only to root.
    securityContext: {runAsUser: 0, runAsNonRoot: false}
    podTemplate:
      spec:
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        containers:
          - name: worker
            securityContext:
              capabilities: {add: [IPC_LOCK]}   # RDMA pins memory
  seq2seq:
    model: google/byt5-base
    train: pairs/train.jsonl
    validation: pairs/dev.jsonl
    sourceColumn: source
    targetColumn: target
  training: {globalBatchSize: 256, epochs: 30, learningRate: 3e-4}
  output:
    path: runs/over-infiniband
