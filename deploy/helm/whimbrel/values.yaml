# Built from deploy/Dockerfile, with the packages that your tasks need.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# tls encrypts every link, with an identity taken from the secret. tcp only authenticates.
protocol: tls
# A Secret of your own with the key "secret". If empty, the chart makes a random one and keeps it through upgrades.
existingSecret: ""

scheduler:
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  # The journal and finished job rows, with which a restarted scheduler carries on.
  storage: 10Gi
  storageClassName: null

worker:
  # Ignored while autoscale is enabled.
  replicas: 2
  # A worker takes its slots and its memory limit from these limits.
  resources:
    limits: {cpu: "1", memory: 2Gi}
  # How much a worker may spill.
  spill: 20Gi
  # How long a pod that is deleted has to hand over its results.
  terminationGracePeriodSeconds: 120
  # More flags for `whimbrel worker`, such as ["--resources=licence=1"].
  extraArgs: []
  env: []
  nodeSelector: {}
  tolerations: []

autoscale:
  enabled: false
  minimum: 0
  maximum: 10
  # It grows until the work at hand would be done in this time.
  targetDuration: 30s
  # How long a worker must be spare before its pod is deleted.
  idleTime: 1m
