from datetime import UTC, datetime

from kubetron.controller.kube.cache import Cache
from kubetron.objects.pod import Pod, PodUsage


def pod(uid, node=None):
    return Pod(uid, uid, "recipe", "hash", 0, datetime(2026, 1, 1, tzinfo=UTC), node)


def test_a_list_removes_what_a_watch_missed_but_yields_to_what_it_brings_meanwhile():
    cache = Cache()
    for uid in ("missed", "deleted", "bound"):
        cache.put_pod(pod(uid))
    with cache.listing() as listed:
        cache.drop_pod(pod("deleted"))
        cache.put_pod(pod("bound", "n1"))
        cache.put_pod(pod("new"))
        listed.pods = {uid: pod(uid) for uid in ("deleted", "bound", "unseen")}
    assert set(cache.pods_of("recipe")) == {pod("bound", "n1"), pod("new"), pod("unseen")}


def test_a_list_never_brings_back_room_that_a_watch_has_seen_taken_or_freed():
    cache, usage = Cache(), PodUsage("n1", {"nvidia.com/gpu": 8000})
    cache.set_pod_usage("missed", usage)
    with cache.listing() as listed:
        cache.set_pod_usage("new", usage)
        cache.set_pod_usage("deleted", None)
        listed.pod_usage = {"deleted": usage, "unseen": usage}
    assert cache.pod_usage.keys() == {"new", "unseen"}
