"""The time to tokenize chat data on one core, as a ratio to transformers' `apply_chat_template` with masks.

Both sides read the same JSON Lines with a tokenizer that is loaded, and must give the same learned tokens.
Kubetron's also writes its files. With `--workers`, it is then timed in that many processes beside one.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import batched, count
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from transformers import AutoTokenizer

from kubetron.recipe.schema.data import Tokenizer
from kubetron_trainer.data.chat.encoder import ChatEncoder
from kubetron_trainer.data.chat.template import ChatTemplates
from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.data.sft.files import ExampleWriter
from kubetron_trainer.data.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# transformers needs the `generation` tags for its masks. Kubetron gets the template without them.
MARKED = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' }}{% if m['role'] == 'assistant' %}"
    "{% generation %}{{ m['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m['content'] + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
PLAIN = MARKED.replace("{% generation %}", "").replace("{% endgeneration %}", "")


def write_conversations(path: Path, messages: int, each: int) -> Path:
    """Questions of 100 characters and answers of 400, from Python's language reference."""
    text, draw = " ".join(" ".join(topics.values()).split()), random.Random(0)

    def message(turn: int) -> dict[str, str]:
        at, is_answer = draw.randrange(len(text) - 400), turn % 2
        content = text[at : at + (400 if is_answer else 100)].strip()
        return {"role": "assistant" if is_answer else "user", "content": content}

    records = ({"messages": list(map(message, range(each)))} for _ in range(messages // each))
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def least_seconds(sides: list[Callable[[], object]], clock: Callable[[], float], rounds: int) -> list[float]:
    """The sides take turns."""
    seconds = np.zeros((rounds, len(sides)))
    for row, side in np.ndindex(seconds.shape):
        started = clock()
        sides[side]()
        seconds[row, side] = clock() - started
    return list(seconds.min(axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=12_000)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    peer, tokenizer = (
        AutoTokenizer.from_pretrained(MODEL),
        load_tokenizer(Tokenizer(type="huggingface", path=MODEL)),
    )
    templates, numbers = ChatTemplates.of(tokenizer, {"default": PLAIN}), count()
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "chat.jsonl")

        def ours(workers: int = 1) -> Path:
            folder = Path(name, str(next(numbers)))
            writer = ExampleWriter(ChatEncoder(tokenizer, templates), "", limit=None)
            writer.write([SourceReader(path)], folder, workers, lambda count: None)
            return folder

        def theirs() -> list[dict[str, list[list[int]]]]:
            conversations = (json.loads(line)["messages"] for line in path.read_text().splitlines())
            return [
                peer.apply_chat_template(list(some), chat_template=MARKED, return_assistant_tokens_mask=True)
                for some in batched(conversations, 1000)
            ]

        for each in (2, 4, 30, 300):
            write_conversations(path, arguments.messages, each)
            folder, found = ours(), theirs()
            ids, masks = (
                np.concatenate([row for some in found for row in some[key]])
                for key in ("input_ids", "assistant_masks")
            )
            learned = np.fromfile(folder / "ids", np.int32)[np.fromfile(folder / "learned", np.bool_)]
            if not np.array_equal(learned, ids[masks == 1]):
                sys.exit("the learned tokens differ")
            mine, other = least_seconds([ours, theirs], time.process_time, rounds=3)
            print(f"{each} messages each: {mine:.2f} s, transformers {other:.2f} s, ratio {mine / other:.2f}")
        if arguments.workers > 1:
            write_conversations(path, 20 * arguments.messages, 4)
            alone, together = least_seconds(
                [ours, lambda: ours(arguments.workers)], time.perf_counter, rounds=1
            )
            print(f"{arguments.workers} processes: {alone / together:.2f}x as fast as one, start included")


if __name__ == "__main__":
    main()
