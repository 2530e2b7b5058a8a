"""fastokens gives the ids of the tokenizers library, or is not used."""

import random

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from kubetron_trainer.data import indexed_writer
from kubetron_trainer.data.readers import Passage
from kubetron_trainer.data.tokenizer import TextTokenizer, bulk
from tests.support.tokenizer_files import PROSE, byte_level, unigram

PIECES = [*PROSE.split(" ")[:99], *" \n\t\x04\xa0", "</s>", "<think>", "中文", "ที่", "e\u0301", "😀", "1234"]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=seed % 40)) for seed in range(300)]


@pytest.fixture(autouse=True)
def _every_corpus_is_large(monkeypatch):
    monkeypatch.setattr(bulk, "SMALL_CORPUS", 0)


def of(rules):
    return TextTokenizer(rules, rules.get_vocab_size(), end_of_document=None)


def with_added_tokens():
    rules = byte_level("</s>")
    rules.add_tokens(["<think>"])
    return rules


def without_a_byte():
    """As SmolLM2's is, which has no token for 0x04."""
    rules = byte_level(merges=())
    rules.model = models.BPE(
        {word: at for at, word in enumerate(sorted(rules.get_vocab().keys() - {"Ĥ"}))}, []
    )
    return rules


def split_by(pattern, merges):
    rules = byte_level(merges=merges)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    rules.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes]
    )
    return Tokenizer.from_str(rules.to_str())


@pytest.mark.parametrize(
    ("rules", "is_fast"),
    [
        (with_added_tokens(), True),
        (without_a_byte(), True),
        (unigram(), False),
        (split_by(r"\d{1,2}+", [("2", "3")]), False),  # a repetition in Oniguruma, and possessive in PCRE2
    ],
)
def test_the_ids_are_the_librarys(rules, is_fast):
    encoder, right = bulk.BulkEncoder(of(rules)), of(rules).encode(TEXTS)
    ids, lengths = encoder.encode(TEXTS)
    assert [each.tolist() for each in np.split(ids, lengths.cumsum()[:-1])] == right
    assert (encoder._fast is not None) == is_fast


@pytest.mark.parametrize(
    ("pattern", "merge", "late"),
    [(r"ж{1,2}+", ("¶", "Ð"), ["жжж"]), (r"zq(?:zq){1,2}+", ("q", "z"), ["zq" * 9] * 200)],
    ids=["at a new character", "in the share that is compared"],
)
def test_a_disagreement_that_only_the_corpus_shows_has_all_of_it_tokenized_again(
    pattern, merge, late, tmp_path, monkeypatch
):
    monkeypatch.setattr(indexed_writer, "BATCH_CHARACTERS", 300)
    monkeypatch.setattr(bulk, "COMPARED_SHARE", 0 if len(late) == 1 else 1 / 16)
    tokenizer, texts, reads = of(split_by(pattern, [merge])), [*["the end"] * 200, *late], []

    def read():
        reads.append(True)
        return map(Passage, texts)

    indexed_writer.tokenize_to_indexed(read, indexed_writer.PassageEncoder(tokenizer, False), tmp_path / "a")
    assert len(reads) == 2
    assert np.fromfile(tmp_path / "a.bin", np.uint16).tolist() == [
        each for ids in tokenizer.encode(texts) for each in ids
    ]
