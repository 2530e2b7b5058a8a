"""Ranks unpickle only what is signed with their generation's key."""

import os
import pickle
from datetime import timedelta
from unittest.mock import patch

import psutil
import pytest
import torch.distributed as dist

from kubetron_trainer.signing import SignatureError, dump_signed, load_signed
from tests.training.harness import run


class MakesFolder:
    """A harmless pickle that shows whether it was loaded."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)


def is_refused(call, *args):
    try:
        call(*args)
    except SignatureError:
        return True
    return False


def exchange(value):
    """What rank 0 gets from rank 1 through each of torch's object collectives."""

    def through(call):
        got = [None, None]
        return "refused" if is_refused(call, got) else got

    is_sender = dist.get_rank() == 1
    mine = value if is_sender else None

    def broadcast(got):
        got[1] = mine
        dist.broadcast_object_list(got, src=1)

    def send(got):
        dist.send_object_list([mine, mine], dst=0) if is_sender else dist.recv_object_list(got, src=1)

    return [
        through(lambda got: dist.gather_object(mine, None if is_sender else got)),
        through(lambda got: dist.all_gather_object(got, mine)),
        through(broadcast),
        through(lambda got: dist.scatter_object_list(got, [mine, None] if is_sender else None, src=1)),
        through(send),
    ]


def probe(ctx, channel):
    from kubetron_trainer.compat import object_collectives
    from kubetron_trainer.device import select_device

    device = select_device(ctx)
    from kubetron_trainer.distributed import Communicator

    world, found = Communicator(ctx, device), {}
    payload = MakesFolder(ctx.run_dir.path / "loaded")
    port = int(os.environ["MASTER_PORT"])
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60))  # as one with no key can
    found["listening"] = {
        each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN
    }

    def decisions():
        return {name for name in store.list_keys() if "decision" in name}

    found["decided"] = world.decide_on_rank_0(lambda: {"step": 3})
    genuine = store.get(*decisions())
    found["forged decisions"] = []
    for forged in (pickle.dumps(payload), dump_signed(b"wrong", "decision 2 of rank 0", payload), genuine):
        world.barrier()
        if ctx.rank == 0:
            before = decisions()
            world.decide_on_rank_0(lambda: None)
            store.set(*decisions() - before, forged)
        world.barrier()
        if ctx.rank == 1:
            found["forged decisions"].append(is_refused(world.decide_on_rank_0, None))

    found["signed"] = exchange("text")
    if ctx.rank == 1:
        object_collectives.sign_with(b"wrong")
    found["wrong key"] = exchange(None) if ctx.rank == 0 else unloaded(payload)
    if ctx.rank == 1:
        patch.object(dist.distributed_c10d, "_pickler", pickle.Pickler).start()
    found["unsigned"] = exchange(None) if ctx.rank == 0 else unloaded(payload)
    return found


def unloaded(payload):
    """Sends it, and neither loads nor returns the copy that comes back."""
    with patch.object(dist.distributed_c10d, "_tensor_to_object", return_value=None):
        exchange(payload)


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    return run(tmp_path_factory.mktemp("signed"), ranks=2, work=probe)


def test_a_decision_in_the_store_is_loaded_only_with_its_own_signature(probed):
    assert probed.results[1]["decided"] == {"step": 3}
    assert probed.results[1]["forged decisions"] == [True] * 3
    assert not (probed.folder / "loaded").exists()


def test_each_object_collective_carries_what_is_signed_and_refuses_the_rest(probed):
    """This also fails if torch's collectives stop going through the names that compat/ replaces."""
    found = probed.results[0]
    assert found["signed"] == [[None, "text"]] * 3 + [["text", None], ["text", "text"]]
    assert found["wrong key"] == found["unsigned"] == ["refused"] * 5
    assert not (probed.folder / "loaded").exists()


def test_the_ranks_of_one_node_listen_on_loopback_alone(probed):
    assert [found["listening"] for found in probed.results] == [{"127.0.0.1"}] * 2


def test_a_signed_pickle_is_bound_to_its_key_its_subject_and_every_byte(tmp_path):
    signed = dump_signed(b"key", "subject", MakesFolder(tmp_path / "loaded"))
    flipped = [signed[:at] + bytes([signed[at] ^ 1]) + signed[at + 1 :] for at in range(len(signed))]
    for damaged in [*flipped, *(signed[:end] for end in range(len(signed))), signed + b"."]:
        assert is_refused(load_signed, b"key", "subject", damaged)
    assert is_refused(load_signed, b"other", "subject", signed)
    assert is_refused(load_signed, b"key", "other", signed)
    assert not (tmp_path / "loaded").exists()
    load_signed(b"key", "subject", signed)
    assert (tmp_path / "loaded").exists()
