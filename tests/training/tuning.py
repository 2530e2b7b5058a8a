"""Small fine-tuning recipes, and made-up questions for them."""

import json
import random

LORA = {"peft": {"method": "lora", "rank": 4, "alpha": 6}, "model": {"layers": 2}}
WORDS = ["ash", "birch", "cedar", "elm", "fir", "larch", "oak", "pine", "rowan", "yew"]


def questions(count=12):
    """As the hub has them. Prompts and answers differ in length, so that a wrong average shows."""
    draw = random.Random(0)
    for number in range(count):
        words = draw.choices(WORDS, k=draw.randint(1, 9))
        answer, context = " ".join(words[-draw.randint(1, 3) :]), " ".join(words)
        answers = {"text": [answer], "answer_start": [context.rindex(answer)]}
        yield {"context": context, "question": f"{number}?", "answers": answers}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def squad(path, **data):
    return {
        "data": {"format": "squad", "train": [{"path": str(path)}], "tokenizer": {"type": "bytes"}, **data},
        "model": {"vocabSize": 300},
        "training": {"sequenceLength": 160},
    }
