"""The schedule that overlaps experts' traffic gives the plain schedule's numbers. `-rP` shows the gaps.

Megatron refuses it in fp32. Both schedules add the same terms in the same order, so even in bf16 they agree.
The exception is an embedding that one stage uses twice: the plain pass adds its two gradients in 16 bits.
"""

import pytest

from tests.training.harness import difference, run
from tests.training.miniatures import DEEPSEEK, MIXTRAL, depth_for, moe, split

TOLERANCE, FP16_TOLERANCE = 1e-6, 1e-3
COMMON = {
    "training": {"steps": 3, "globalBatchSize": 8, "precision": "bf16"},
    "evaluation": {"everySteps": 2, "batches": 1},
    "communication": {"overlapGradReduce": True, "overlapParamGather": True},
}
OVERLAP = {"communication": {"expertOverlap": True}}
INTERLEAVED = split(pipeline=2, virtualPipeline=2, expert=2)
TP2 = split(tensor=2, sequence=True)
FP16 = {"training": {"precision": "fp16", "lossScale": {"initial": 64}}}
DROPOUT = {"model": {"hiddenDropout": 0.1}}
RECOMPUTED = {"training": {"recompute": {"granularity": "selective", "modules": ["core_attn", "mlp"]}}}
NO_MTP = {"model": {"mtp": {"layers": 0}}}
PADDED = moe(capacityFactor=0.8, padToCapacity=True)
QUICK = {"deepseek-fp16": (DEEPSEEK, 2, split(expert=2), FP16)}
LONG = {
    "deepseek-interleaved": (DEEPSEEK, 4, INTERLEAVED),
    "deepseek-prediction-alone": (DEEPSEEK, 4, INTERLEAVED, split(pipelineLayout="Et|tt|t|mL"), RECOMPUTED),
    "deepseek-tp2": (DEEPSEEK, 2, TP2, split(expert=2, expertTensor=1), NO_MTP),
    "deepseek-tp2-fp16": (DEEPSEEK, 2, TP2, split(expert=2, expertTensor=1), FP16),
    "deepseek-cp2": (DEEPSEEK, 2, split(context=2, expert=2), NO_MTP),
    "deepseek-cp2-fp16": (DEEPSEEK, 2, split(context=2, expert=2), FP16),
    "deepseek-tied-fp16": (DEEPSEEK, 2, split(expert=2), FP16, {"model": {"tiedEmbeddings": True}}),
    "mixtral-loss-alone": (MIXTRAL, 4, INTERLEAVED, split(pipelineLayout="E|tt|tt|L")),
    "mixtral-etp2": (MIXTRAL, 4, TP2, split(expert=2, expertTensor=2), PADDED),
    "mixtral-one-expert-a-rank": (MIXTRAL, 4, split(expert=4), moe(experts=4), DROPOUT),
    "mixtral-documents": (MIXTRAL, 2, split(expert=2), {"data": {"documentMask": True}}),
    "mixtral-one-micro-batch": (MIXTRAL, 2, split(expert=2), {"training": {"microBatchSize": 4}}),
}


def refuse_the_plain_pass(ctx):
    """In training, only the overlapping schedule can then run a layer."""
    import torch
    from megatron.core.transformer.transformer_layer import TransformerLayer

    forward = TransformerLayer.forward

    def only_evaluating(*args, **kwargs):
        assert not torch.is_grad_enabled()
        return forward(*args, **kwargs)

    TransformerLayer.forward = only_evaluating


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.long) for name in LONG)])
def test_overlap_changes_no_number(name, tmp_path):
    model, ranks, *changes = (QUICK | LONG)[name]
    spec = COMMON, model, depth_for(*changes), *changes
    plain = run(tmp_path / "plain", *spec, ranks=ranks)
    overlapped = run(tmp_path / "overlapped", *spec, OVERLAP, ranks=ranks, before=refuse_the_plain_pass)
    gap = difference(overlapped, plain)
    print(f"gap of {name}: {gap:.1e}")
    tolerance = FP16_TOLERANCE if FP16 in changes else TOLERANCE
    assert gap < tolerance
    for loss in ("auxLoss", "zLoss", "mtpLoss"):
        assert overlapped.column(loss) == pytest.approx(plain.column(loss), abs=tolerance)
