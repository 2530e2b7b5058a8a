"""Kubetron: train Megatron models on Kubernetes from one short YAML file."""

__version__ = "0.1.0"
