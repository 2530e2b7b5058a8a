from hypothesis import given
from hypothesis import strategies as st

from kubetron.huggingface.tensors import Fused, layer_key


@given(
    st.integers(1, 4),
    st.lists(st.integers(1, 5), min_size=1, max_size=3),
    st.integers(0, 70),
    st.integers(0, 70),
)
def test_the_spans_of_any_range_of_rows_are_that_range_of_the_interleaving(groups, sizes, top, count):
    tensor = Fused({str(part): size * groups for part, size in enumerate(sizes)}, groups=groups)
    whole = [
        (str(part), group * size + row)
        for group in range(groups)
        for part, size in enumerate(sizes)
        for row in range(size)
    ]
    found = {
        ours: (span.name, theirs)
        for span in tensor.spans(top, top + count)
        for ours, theirs in zip(range(200)[span.megatron_rows], range(200)[span.hf_rows], strict=True)
    }
    assert found == dict(enumerate(whole[top : top + count]))


def test_a_key_gets_the_numbers_that_it_leaves_out():
    expected = "decoder.layers.3.mlp.experts.experts.5.linear_fc1.weight"
    assert layer_key("decoder.layers.mlp.experts.experts.linear_fc1.weight", (3, 5, 64, 0)) == expected
    assert layer_key("decoder.layers.3.mlp.experts.experts.linear_fc1.weight", (5, 64, 0)) == expected
