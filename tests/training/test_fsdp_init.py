"""FSDP draws its initial weights after it has sharded them."""

from tests.training.footprint import start_rank
from tests.training.harness import in_worker, recipe_of
from tests.training.miniatures import DEEPSEEK, split

LAYOUT = [
    DEEPSEEK,
    {"model": {"layers": 2}, "training": {"precision": "bf16"}},
    split(tensor=2, sequence=True),
]


def whole_weights(recipe):
    (chunk,) = start_rank(recipe, 0)[0].chunks
    return {name: weight.flatten().tolist() for name, weight in chunk.module.named_parameters()}


def ranges_and_copies(recipe):
    (chunk,) = start_rank(recipe, 0)[0].chunks
    copies = chunk.param_and_grad_buffer.optimizer_named_parameters
    return [
        (name, start, values.flatten().tolist(), copy._local_tensor.flatten().tolist())
        for (name, copy), (_, values, start) in zip(copies, chunk.ranges(), strict=True)
    ]


def test_a_ranks_ranges_and_their_fp32_copies_are_those_of_the_unsharded_weights():
    experts = split(expert=2, expertTensor=1)
    whole = in_worker(whole_weights, recipe_of(*LAYOUT, experts, ranks=4))
    ranges = in_worker(ranges_and_copies, recipe_of(*LAYOUT, experts, split(fsdp=True), ranks=4))
    assert {name for name, *_ in ranges} == set(whole)
    assert any(values for name, _, values, _ in ranges if "local_experts" in name)
    for name, start, values, copy in ranges:
        assert values == copy == whole[name][start : start + len(values)], name
