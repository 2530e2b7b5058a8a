from tests.support.cluster import OPERATOR_NAMESPACE, command, install_chart
from tests.support.recipes import tiny


def test_a_run_finishes_while_the_chart_is_uninstalled_and_the_status_catches_up(namespace):
    run = namespace.submit(tiny(scheduling={"backend": "job"}))
    run.wait(lambda: run.pods)
    command("helm", "uninstall", "kubetron", "--namespace", OPERATOR_NAMESPACE, "--wait")
    try:
        run.wait(lambda: not run.live_pods, seconds=300)
        assert run.status["phase"] != "Succeeded"
        namespace.kubectl("delete", "pods", "--all")  # as the pod collector would, with their last words
    finally:
        install_chart()
    run.wait_for_condition("Succeeded")
    assert run.status["checkpoint"]["step"] == 4
