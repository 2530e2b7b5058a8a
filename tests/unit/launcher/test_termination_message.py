from kubetron.report import Cause, Fault, Identity, Report, Restarts
from kubetron_trainer.launcher.run import termination_message


def test_a_long_report_fits_the_kubelets_limit_and_still_parses():
    fault = Fault(cause=Cause.BAD_DATA, message="語" * 1500)
    identity = Identity(uid="u", hash="h", attempt=0)
    message = termination_message(
        Report(identity=identity, restarts=Restarts(last=fault), warnings=["w" * 999] * 9)
    )
    assert len(message) <= 4096
    assert Report.model_validate_json(message).restarts.last.message.startswith("語語語")
