"""An operator that watches one namespace, beside others that the test starts, pauses and deafens."""

import signal

import pytest

from tests.support.cluster import Namespace, upgrade_chart
from tests.support.local_operator import local_operator
from tests.support.markers import exclusive
from tests.support.recipes import parked, resource
from tests.support.waiting import wait_for

pytestmark = exclusive


@pytest.fixture(scope="module")
def watched(chart):
    with Namespace.fresh() as only:
        upgrade_chart(watchNamespaces=[only.name])
        try:
            yield only
        finally:
            upgrade_chart()


def test_the_operator_runs_and_may_write_only_where_it_watches(watched, namespace):
    applied = namespace.kubectl("apply", "-f", "-", stdin=resource(parked()), check=False)
    assert f"may write nothing in the namespace {namespace.name}, so this would never run" in applied.stderr
    namespace.bypass_webhook()
    namespace.submit(parked())
    run = watched.submit(parked())
    run.wait(lambda: run.pods)
    assert "status" not in namespace.get("trainingrecipes", "first")
    may = ["auth", "can-i", "create", "jobs", "--as=system:serviceaccount:kubetron:kubetron-operator"]
    assert [place.kubectl(*may, check=False).stdout for place in (watched, namespace)] == ["yes\n", "no\n"]


def test_a_recipe_is_handled_though_the_watch_was_swallowed(watched, namespace):
    namespace.bypass_webhook()
    with local_operator(f"--watch={namespace.name}") as (_, proxy):
        namespace.submit(parked(suspend=True), "before").wait_for_condition("Suspended")
        wait_for(lambda: len(proxy.watches) >= 4)
        proxy.swallow_watches()
        namespace.submit(parked(suspend=True), "after").wait_for_condition("Suspended", seconds=60)


def test_a_paused_leader_is_replaced_and_writes_nothing_when_it_wakes(watched, namespace):
    def holder():
        return [lease["spec"]["holderIdentity"] for lease in namespace.list("leases")]

    namespace.bypass_webhook()
    flags = [f"--watch={namespace.name}", f"--namespace={namespace.name}"]
    with local_operator(*flags, "--identity=old") as (old, old_proxy):
        wait_for(lambda: holder() == ["old"])
        with local_operator(*flags, "--identity=new") as (new, _):
            old.send_signal(signal.SIGSTOP)
            run = namespace.submit(parked())
            run.wait(lambda: run.pods)
            assert holder() == ["new"]

            old_proxy.requests.clear()
            old.send_signal(signal.SIGCONT)
            assert old.wait(60) == 1
            # The pause may have caught a renewal on its way, which the API server refuses as stale.
            assert [
                line for line in old_proxy.requests if not line.startswith("GET") and "/leases/" not in line
            ] == []
            assert len(namespace.list("jobs")) == 1
            events = run.events  # once, since the new leader may add one
            assert len(events) == len(set(events))

            new.terminate()
            assert (new.wait(60), holder()) == (0, [""])
