# Required. Build docker/Dockerfile and push it, such as to registry.example.com/gradwire:0.2.0.
image: ""
# Names of Secrets, for the workers' image too.
imagePullSecrets: []

# Part of every stored model: read docs/kubernetes.md before you change it.
shards: 2
# Shards on one node share its link, which gains nothing. "preferred" allows that, for a trial.
antiAffinity: required
clusterDomain: cluster.local

# Name existing Secrets for TLS and for tokens or client certificates, or set `insecure`.
security:
  # Its key `tokens` is the server's token file.
  tokenSecret: ""
  # Its `tls.crt` and `tls.key`, for *.RELEASE.NAMESPACE.svc.cluster.local.
  tlsSecret: ""
  # Its `ca.crt` must have signed each client's certificate.
  clientCaSecret: ""
  # Allows less than that, on a network that you trust.
  insecure: false

# Of each shard. The server takes 3/4 of the memory limit for tensors, and a thread for each CPU of
# the limit. It cannot see requests: if you remove the CPU limit, set flags.threads.
resources:
  limits:
    cpu: 4
    memory: 8Gi

# One GPU for each shard. It needs an image built with --target cuda.
gpu:
  enabled: false
  resource: nvidia.com/gpu
  runtimeClassName: ""

# Each shard's volume: room for keep-checkpoints + 1 copies of its weights and optimizer state.
storage:
  size: 32Gi
  # Empty for the cluster's default.
  className: ""

# How long a shard may take to restore its state, and to write its last checkpoint.
startSeconds: 600
stopSeconds: 120

# The server's other flags, such as {checkpoint-seconds: 300, log-format: json}.
flags: {}

podAnnotations: {}
nodeSelector: {}
tolerations: []

# An Indexed Job. Each pod gets GRADWIRE_SERVER, the credentials, WORKER_INDEX and WORKER_COUNT.
workers:
  enabled: false
  count: 4
  # With neither, four gradwire-worker processes from the server's image train a small vector.
  image: ""
  command: []
  # Of each worker. One that starts long before the shards spends some.
  retries: 10

  # With security.tokenSecret: its key `token` is one token.
  tokenSecret: ""
  # With security.tlsSecret: its `ca.crt` signed the shards' certificate. By default that same Secret.
  caSecret: ""
  # With security.clientCaSecret: its `tls.crt` and `tls.key`.
  clientCertSecret: ""

  # As in any pod. The root file system is read-only, but /tmp and /dev/shm are not.
  env: []
  resources: {}
  volumes: []
  volumeMounts: []
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
