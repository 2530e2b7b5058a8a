"""The plan of a save, and the files that come of it, against torch's and Megatron's own."""

import pytest

from tests.training.harness import EXPERTS, in_worker, run


def shard(corner, shape, whole=(4, 6), key="w", dtype="float32"):
    import torch
    from megatron.core.dist_checkpointing.mapping import ShardedTensor

    data = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
    return ShardedTensor(key, data, data.dtype, shape, whole, corner, None)


def refusal(*ranks):
    from kubetron_trainer.checkpoints.save_plan import SavePlanError, merge_plans, plan_rank

    try:
        merge_plans([plan_rank(shard(*box) for box in boxes) for boxes in ranks])
    except SavePlanError as error:
        return str(error)
    return None


def refusals():
    top, bottom = ((0, 0), (2, 6)), ((2, 0), (2, 6))
    rows = [((row, 0), (1, 6)) for row in range(4)]
    return {
        "whole": refusal([top], [], [bottom]),
        "hole": refusal([top], []),
        "twice": refusal([top, bottom], [bottom]),
        "outside": refusal([top], [((3, 0), (2, 6))]),
        "same volume and center": refusal([rows[0], rows[3]], [rows[0], rows[3]]),
        "shape": refusal([top], [(*bottom, (4, 7))]),
        "type": refusal([top], [(*bottom, (4, 6), "w", "bfloat16")]),
    }


def test_a_plan_with_a_hole_or_an_overlap_is_refused():
    found = in_worker(refusals)
    assert found.pop("whole") is None
    assert "they hold 12 values, and the tensor has 24" in found["hole"]
    for case, message in found.items():
        assert ("disagree" if case in ("shape", "type") else "chunks of w leave a hole") in message


def wrong_verdicts():
    """Cuts a tensor at random, perhaps moves a box, and counts how often each value is covered."""
    import numpy as np

    random, whole, wrong = np.random.default_rng(0), (3, 4, 6), []
    for _ in range(300):
        boxes = [[np.zeros(3, int), np.array(whole)]]
        for _ in range(12):
            (corner, shape), axis = boxes[random.integers(len(boxes))], random.integers(3)
            if shape[axis] > 1:
                cut = np.eye(3, dtype=int)[axis] * random.integers(1, shape[axis])
                boxes.append([corner + cut, shape - cut])
                shape[axis] = cut[axis]
        for _ in range(random.integers(3)):
            moved = boxes[random.integers(len(boxes))]
            moved[0] = random.integers(np.array(whole) - moved[1] + 1)
        counts = np.zeros(whole)
        for corner, shape in boxes:
            counts[tuple(map(slice, corner, corner + shape))] += 1
        ranks = [[(tuple(corner), tuple(shape), whole)] for corner, shape in boxes]
        if (refusal(*ranks) is None) != (counts == 1).all():
            wrong.append(boxes)
    return wrong


def test_the_check_agrees_with_counting_each_value():
    assert in_worker(wrong_verdicts) == []


def index_of_many_ranks(ranks):
    import pickle

    import numpy as np
    import torch
    from torch.distributed.checkpoint import filesystem, metadata

    from kubetron_trainer.checkpoints.save_plan import merge_plans, plan_rank
    from kubetron_trainer.checkpoints.torch_dist import WrittenFile, pickled_index

    rows = 2**20  # so that corners, like the offsets and checksums here, pass 32 bits
    plans = [plan_rank([shard((rank * rows, 0), (rows, 2), (ranks * rows, 2))]) for rank in range(ranks)]
    archives = [[(rank * 2**33, 9, 2**32 - 1 - rank)] for rank in range(ranks)]
    archives[0].insert(0, (0, 5, 7))
    files = [WrittenFile(f"__{rank}_0.distcp", 0, 0, np.array(each)) for rank, each in enumerate(archives)]
    ours = pickle.loads(b"".join(pickled_index(merge_plans(plans), files)))

    corners = [torch.Size((rank * rows, 0)) for rank in range(ranks)]
    chunks = [metadata.ChunkStorageMetadata(corner, torch.Size((rows, 2))) for corner in corners]
    tensor = metadata.TensorStorageMetadata(
        metadata.TensorProperties(), torch.Size((ranks * rows, 2)), chunks
    )
    common = "common_state/shard_0_1"
    places = {metadata.MetadataIndex(common): filesystem._StorageInfo("__0_0.distcp", 0, 5)} | {
        metadata.MetadataIndex("w", corner): filesystem._StorageInfo(f"__{rank}_0.distcp", rank * 2**33, 9)
        for rank, corner in enumerate(corners)
    }
    entries = {common: metadata.BytesStorageMetadata(), "w": tensor}
    theirs = metadata.Metadata(entries, storage_data=places, version=filesystem.CURRENT_DCP_VERSION)
    return ours == theirs, [place.checksum for place in ours.storage_data.values()]


@pytest.mark.parametrize("ranks", [1, 16_384])
def test_the_index_is_what_torch_would_pickle_with_a_checksum_for_each_archive(ranks):
    assert in_worker(index_of_many_ranks, ranks) == (True, [7, *range(2**32 - 1, 2**32 - 1 - ranks, -1)])


def member_of_an_envelope(path, size):
    import zipfile

    import torch

    from kubetron_trainer.checkpoints.torch_dist import _envelope

    head, tail_parts = _envelope(torch.uint8, (size,))
    with path.open("w+b") as file:
        file.write(head)
        file.seek(len(head) + size)  # a hole, in place of the values
        file.write((123).to_bytes(4, "little").join(tail_parts))
        (member,) = (each for each in zipfile.ZipFile(file).infolist() if each.filename.endswith("/data/0"))
    return member.file_size, member.CRC


def test_a_chunk_of_over_4_gib_gets_a_whole_zip64_archive(tmp_path):
    assert in_worker(member_of_an_envelope, tmp_path / "archive", 2**32 + 1) == (2**32 + 1, 123)


def keys_that_megatron_loads_otherwise(folder):
    import io
    import zipfile

    import torch
    from megatron.core import dist_checkpointing

    from kubetron_trainer.checkpoints.index import CheckpointIndex
    from kubetron_trainer.checkpoints.reader import Destination, TensorReader
    from kubetron_trainer.storage.run_dir import RunDir

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    checkpoint = RunDir(folder).checkpoints.newest()
    theirs = dist_checkpointing.load_plain_tensors(str(checkpoint.path))
    reader = TensorReader(checkpoint)
    ours = {key: torch.empty_like(theirs[key]) for key in reader.tensors}
    reader.fill(Destination(key, (0,) * values.ndim, values) for key, values in ours.items())
    for chunk in CheckpointIndex(checkpoint).chunks():
        file, offset, length, _ = chunk.archive
        archive = (checkpoint.path / file).read_bytes()[offset : offset + length]
        assert zipfile.ZipFile(io.BytesIO(archive)).testzip() is None
        # The first release's export takes a chunk to be of one layer and one expert.
        assert "linear_fc" not in chunk.key or set(chunk.shape[:-2]) == {1}
    return len(ours), [key for key in ours if not ours[key].equal(theirs[key])]


def test_megatrons_loader_reads_what_several_ranks_have_saved(tmp_path):
    layout = {"parallelism": {"expert": 2}, "training": {"steps": 1, "precision": "bf16"}}
    run(tmp_path, EXPERTS, layout, ranks=2)
    count, different = in_worker(keys_that_megatron_loads_otherwise, tmp_path)
    assert (count > 40, different) == (True, [])
