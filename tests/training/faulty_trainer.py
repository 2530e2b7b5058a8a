"""scripted_faults.py for the CPU's fork server, which does the slow imports once."""

from kubetron_trainer.preload import warm_up
from tests.training.scripted_faults import record_collectives, train

__all__ = ["record_collectives", "train", "warm_up"]
