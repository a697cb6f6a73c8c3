# The claim that the examples mount. Every node must be able to write to it at once.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: datasets
spec:
  accessModes: [ReadWriteMany]
  # storageClassName: nfs   # name a class that offers ReadWriteMany if the default does not
  resources:
    requests: {storage: 100Gi}
