apiVersion: v2
name: gradwire
description: The shards of a Gradwire parameter server, and an example Job of workers
version: 0.2.0
# For the Job's backoffLimitPerIndex.
kubeVersion: ">=1.29.0-0"
