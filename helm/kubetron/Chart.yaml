apiVersion: v2
name: kubetron
description: A Kubernetes operator that trains Megatron models from one short YAML file
type: application
version: 0.1.0
appVersion: 0.1.0
# Jobs have backoffLimitPerIndex and podReplacementPolicy by default from 1.29.
kubeVersion: ">=1.29.0-0"
keywords: [megatron, training, llm, pytorch]
