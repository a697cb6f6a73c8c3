# A pod that sees the volume as the workers do: for copying files, and for `stoker plan`,
# `inspect` and `verify`. See docs/data.md.
apiVersion: v1
kind: Pod
metadata:
  name: stoker-shell
spec:
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: shell
      image: registry.example.com/stoker-worker:0.2.0
      command: [sleep, infinity]
      workingDir: /data
      # The Secrets that the examples use, if they exist when this pod starts.
      env:
        - name: HF_TOKEN
          valueFrom: {secretKeyRef: {name: huggingface, key: token, optional: true}}
      envFrom:
        - secretRef: {name: s3, optional: true}
      volumeMounts:
        - {name: data, mountPath: /data}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: datasets}
