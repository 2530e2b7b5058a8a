"""Imported by the harness's fork server, so that no rank imports for itself what most tests need."""

import kubetron_trainer.preload  # noqa: F401  # first, since it adapts torch

# isort: split
import pytest  # noqa: F401
import transformers.modeling_utils
import transformers.models.auto.modeling_auto
import transformers.models.auto.tokenization_auto  # noqa: F401

import tests.training.harness  # noqa: F401
