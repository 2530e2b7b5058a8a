import asyncio

from kubetron.controller.kube import workqueue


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
