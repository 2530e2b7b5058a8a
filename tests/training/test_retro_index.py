"""`kubetron data retro-index`, run as a user runs it, with a sentence encoder in a folder."""

import json
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

from tests.support.vocabulary import write_wordpiece
from tests.training.harness import in_worker, run
from tests.training.test_retro_data import EVALUATED, retro

OPTIONS = ["--output=index", "--encoder=./encoder", "--tokenizer=bytes"]


def retro_index(folder, *arguments, before=""):
    program = f"import sys; {before}from kubetron.cli.app import main; main()"
    command = [sys.executable, "-c", program, "data", "retro-index", "text.jsonl", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def save_encoder(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    from kubetron.recipe.schema.data import Tokenizer
    from kubetron_trainer.data.tokenizer import load_tokenizer

    words = StaticEmbedding(load_tokenizer(Tokenizer(**write_wordpiece(folder))).backend, embedding_dim=16)
    SentenceTransformer(modules=[words]).save(str(folder / "encoder"), create_model_card=False)


def test_a_retro_learns_from_what_the_command_wrote(tmp_path):
    in_worker(save_encoder, tmp_path)
    texts = [text[:199] for text in topics.values() if len(text) > 199 and text[:199].isascii()][:40]
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    done = retro_index(tmp_path, *OPTIONS, "--chunk-size=4", "--split=9,1,0", "--search=approximate")
    assert done.stdout.startswith(
        "index: 40 documents, 8,000 tokens, 2,000 chunks with 8 neighbors each (app"
    )
    assert "embedding: 100%" in done.stderr
    source = {"path": str(tmp_path / "index")}
    changes = retro(32, sources=[source], split=[9, 1, 0], tokenizer={"type": "bytes"}) | EVALUATED
    trained = run(tmp_path / "run", changes, {"model": {"vocabSize": 257}, "training": {"steps": 10}})
    assert trained.metrics[-1]["validationLoss"] < trained.metrics[0]["loss"] - 1
    # Eight bytes of English often recur, so some neighbors are copies. None is missing.
    assert all("retrieve a copy" in each for each in trained.channels[0].warnings)


@pytest.mark.parametrize(
    ("arguments", "before", "words"),
    [
        (OPTIONS, "sys.modules['faiss'] = None; ", "needs faiss; install Kubetron with its [retro] extra"),
        ([*OPTIONS, "--split=98,2"], "", "--split '98,2' is not shares"),
        ([*OPTIONS, "--split=nan,1,1"], "", "is not shares"),
        (OPTIONS, "", "--encoder: ./encoder is not a folder"),
        (["absent.txt", *OPTIONS], "", "absent.txt: No such file"),
    ],
)
def test_a_mistake_is_one_line_and_exit_1(arguments, before, words, tmp_path):
    (tmp_path / "text.jsonl").write_text('{"text": "a"}\n')
    failed = retro_index(tmp_path, *arguments, before=before)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert words in failed.stderr
