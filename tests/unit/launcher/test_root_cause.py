from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.protocol import Done
from kubetron_trainer.launcher.root_cause import root_cause


def test_the_rank_that_vanished_is_blamed_before_the_peers_that_noticed():
    causes = (Cause.WORKER_ERROR, Cause.WORKER_KILLED, Cause.WORKER_ERROR)
    results = [Done(fault=Fault(cause=cause, message="", rank=rank)) for rank, cause in enumerate(causes)]
    assert root_cause(results, is_interrupted=False).fault.rank == 1
    assert root_cause(results, is_interrupted=True).fault.cause is Cause.INTERRUPTED
