"""Tunes SmolLM2-135M by `kubectl apply`, and scores it in transformers on articles that it did not see.

FILE is in SQuAD 1.1's format. The figures in the docs are for XQuAD's English file (Artetxe, Ruder and
Yogatama, 2019): questions from SQuAD 1.1 (Rajpurkar et al., 2016), under CC BY-SA 4.0.
"""

import argparse
import json
import shutil
import sys
import time
from pathlib import Path

from benchmarks import squad_scores
from kubetron.recipe import yaml_io
from tests.support.cluster import Namespace, Run, install_chart

EXAMPLE = Path(__file__).parents[1] / "examples" / "smollm2-squad.yaml"
HELD_OUT_EVERY = 8  # articles
SHOTS = 3
PATIENCE_SECONDS = 3600


def split(file: Path, questions: int) -> tuple[list[dict], list[dict]]:
    """Paragraphs to train on, the shortest first because they cost the least, and all the held-out ones."""
    articles = list(enumerate(json.loads(file.read_bytes())["data"]))
    seen, unseen = (
        [
            each
            for number, article in articles
            if bool(number % HELD_OUT_EVERY) == is_seen
            for each in article["paragraphs"]
        ]
        for is_seen in (True, False)
    )
    chosen = []
    for paragraph in sorted(seen, key=lambda paragraph: len(paragraph["context"])):
        if (room := questions - sum(len(each["qas"]) for each in chosen)) > 0:
            chosen.append(paragraph | {"qas": paragraph["qas"][:room]})
    return chosen, unseen


def tune(model: Path, paragraphs: list[dict], export: Path) -> None:
    install_chart()
    with Namespace.fresh() as namespace:
        volume = namespace.claim("models")
        shutil.copytree(model, volume / "SmolLM2-135M")
        records = [question | {"context": each["context"]} for each in paragraphs for question in each["qas"]]
        (volume / "train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        started = time.monotonic()
        namespace.kubectl("apply", "-f", EXAMPLE)
        run = Run(namespace, yaml_io.load_all(EXAMPLE.read_bytes())[0]["metadata"]["name"])
        run.wait(lambda: run.status.get("phase") in ("Succeeded", "Failed"), PATIENCE_SECONDS, interval=5)
        if run.status["phase"] == "Failed":
            sys.exit(run.describe())
        print(
            f"tuned on {len(records)} questions in {time.monotonic() - started:.0f} s: {run.status['export']}"
        )
        shutil.copytree(run.folder / "export", export)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="FILE", type=Path)
    parser.add_argument("--model", type=Path, required=True, help="the folder of HuggingFaceTB/SmolLM2-135M")
    parser.add_argument(
        "--export", type=Path, required=True, help="where the tuned model goes, or already is"
    )
    parser.add_argument("--questions", type=int, default=160, help="to train on")
    parser.add_argument("--no-score", action="store_true", help="only tune")
    arguments = parser.parse_args()
    seen, unseen = split(arguments.file, arguments.questions)
    if not arguments.export.exists():
        tune(arguments.model, seen, arguments.export)
    if not arguments.no_score:
        contenders = {
            "tuned": (arguments.export, []),
            f"base, after {SHOTS} solved examples": (arguments.model, seen[:SHOTS]),
            "base, same prompt": (arguments.model, []),
        }
        squad_scores.compare(contenders, unseen)


if __name__ == "__main__":
    main()
