"""`checkpoint.copyTo` on a cluster: a store that is down, a suspension, and a claim that is deleted."""

import json
import math

import pytest

from tests.support.endless_run import CLAIM, EndlessRun
from tests.support.object_store import KEYS


@pytest.mark.long
def test_a_run_goes_on_from_its_copy_after_its_claim_is_deleted(namespace, cluster_s3, assert_unbroken):
    copying = {"checkpoint": {"copyTo": cluster_s3.url}, "objectStore": cluster_s3.settings}
    first = EndlessRun(namespace, **copying).start()
    first.wait(lambda: first.status.get("copy", {}).get("step"))
    first.advance(9)
    namespace.kubectl("delete", "pvc", CLAIM, "--wait=false")
    namespace.kubectl("delete", "ktr", "first", "--cascade=foreground")
    namespace.kubectl("wait", "--for=delete", "pvc", CLAIM, "--timeout=120s")

    steps = {"training": {"steps": 120}}
    second = EndlessRun(namespace, "second", **copying, **steps)
    second.clear("step-delay")
    second.start().wait_for_condition("Succeeded")
    status = second.status
    assert "of an earlier run of first" in status["continuation"]
    assert f"was fetched from the copy in {cluster_s3.url}" in status["continuation"]
    assert (status["copy"]["step"], status["copy"].keys()) == (120, {"url", "step", "time"})
    assert f"it is copied to {cluster_s3.url}" in status["message"]
    stored = b"".join(map(cluster_s3.get, cluster_s3.names()))
    assert [key for key in KEYS.values() if key.encode() in stored + json.dumps(status).encode()] == []
    assert_unbroken(second)


@pytest.mark.long
def test_a_run_that_is_suspended_in_an_outage_is_copied_by_a_pod_with_no_gpu(namespace, cluster_s3):
    first = EndlessRun(
        namespace, checkpoint={"copyTo": cluster_s3.url}, objectStore=cluster_s3.settings
    ).start()
    first.wait(lambda: first.status.get("copy", {}).get("step"))

    cluster_s3.proxy.throttles = math.inf
    first.slow_down()
    first.wait(lambda: "HTTP 503" in first.status["copy"].get("error", ""))
    first.advance(8).edit(suspend=True)
    first.wait(lambda: first.status["phase"] == "Suspended" and not first.live_pods)
    assert ("Warning", "CopyFailing") in first.events
    assert (first.restarts["count"], "did NOT reach" in first.status["message"]) == (0, True)
    cluster_s3.proxy.throttles = 0
    first.wait(lambda: first.status["copy"].get("step") == first.status["checkpoint"]["step"], 120)
