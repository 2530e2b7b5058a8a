"""The CPU's parity tests, with their own tables and tolerances, and all ranks on the device."""

from functools import partial

import pytest

from tests.gpu.ranks import EAGER
from tests.training import test_document_mask as documents
from tests.training import test_expert_overlap as overlap
from tests.training import test_experts as experts
from tests.training import test_fsdp as fsdp
from tests.training import test_lora_layouts as tuning
from tests.training import test_parity as dense
from tests.training.harness import difference, run
from tests.training.miniatures import split

pytestmark = pytest.mark.usefixtures("shared_device")
data = tuning.data

test_dense = dense.test_a_layout_matches_the_single_rank
test_dense_tied = dense.test_tied_embeddings_stay_tied_across_a_pipeline
test_dense_bf16 = dense.test_bf16_follows_fp32_to_its_own_precision
test_documents = documents.test_a_masked_layout_matches_the_single_rank
test_experts = experts.test_a_layout_matches_the_single_rank
test_sharded = fsdp.test_a_sharded_layout_matches_the_single_rank
test_sharded_resume = fsdp.test_a_run_resumes_with_fsdp_switched_on_or_off
test_tuning = tuning.test_a_layout_tunes_as_one_rank_does


def test_dense_compiled(baseline, monkeypatch, tmp_path):
    eager = baseline(dense.EVALUATED)
    monkeypatch.setenv(EAGER, "0")
    gap = difference(run(tmp_path, dense.EVALUATED, split(tensor=2, sequence=True), ranks=2), eager)
    print(f"gap of tp2-sp, compiled: {gap:.1e}")
    assert gap < dense.TOLERANCE


def test_documents_bf16(baseline, tmp_path):
    """Only 16 bits take flash attention, where a document from another rank has more keys than queries."""
    masked = documents.MASK, {"optimizer": {"lr": 1e-3}}
    rounded, exact = run(tmp_path, *masked, dense.BF16, split(context=2), ranks=2), baseline(*masked)
    print(f"gap of cp2 in bf16: {difference(rounded, exact):.1e}")
    assert rounded.column("loss") == pytest.approx(exact.column("loss"), rel=2**-9)
    assert rounded.column("gradNorm") == pytest.approx(exact.column("gradNorm"), rel=2**-6)


def add_in_order(before, ctx):
    """A GPU adds up a token's experts in any order, which in bf16 would hide what the schedule changes."""
    import torch

    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    if before:
        before(ctx)


@pytest.mark.parametrize("name", overlap.QUICK | overlap.LONG)
def test_schedule(name, monkeypatch, tmp_path):
    def run_in_order(*args, before=None, **options):
        return run(*args, before=partial(add_in_order, before), **options)

    monkeypatch.setattr(overlap, "run", run_in_order)
    overlap.test_overlap_changes_no_number(name, tmp_path)
