import asyncio
from datetime import UTC, datetime

from kubetron.controller.kube import workqueue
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
    cache, tenant = Cache(), PodUsage("n1", {"nvidia.com/gpu": 8000})
    cache.set_tenant("missed", tenant)
    with cache.listing() as listed:
        cache.set_tenant("new", tenant)
        cache.set_tenant("deleted", None)
        listed.tenants = {"deleted": tenant, "unseen": tenant}
    assert cache.tenants.keys() == {"new", "unseen"}


def serve_until(work, passes):
    async def main():
        done, count = asyncio.Event(), 0

        async def counted(key):
            nonlocal count
            count += 1
            try:
                return await work(queue, count)
            finally:
                if count == passes:
                    done.set()

        queue = workqueue.WorkQueue(owner_of=lambda _: None)
        workers = [asyncio.create_task(queue.serve(counted)) for _ in range(4)]
        queue.open(["key"])
        await asyncio.wait_for(done.wait(), 10)
        await asyncio.sleep(0.05)
        for worker in workers:
            worker.cancel()
        return count

    return asyncio.run(main())


def test_many_changes_during_a_pass_give_one_more_pass_after_it():
    order = []

    async def work(queue, count):
        order.append("begin")
        for _ in range(10 if count == 1 else 0):
            queue.add("key")
            await asyncio.sleep(0)
        order.append("end")

    assert serve_until(work, 2) == 2
    assert order == ["begin", "end"] * 2


def test_a_pass_that_raises_is_tried_again(monkeypatch):
    monkeypatch.setattr(workqueue, "FIRST_RETRY_SECONDS", 0.001)

    async def work(queue, count):
        if count < 3:
            raise OSError

    assert serve_until(work, 3) == 3
