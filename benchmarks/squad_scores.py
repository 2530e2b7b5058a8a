"""SQuAD's F1 and exact match for a model in transformers, with greedy decoding."""

import copy
import re
import statistics
import string
from collections import Counter
from pathlib import Path

MAX_ANSWER_TOKENS = 16
# A base model does not end its text, so its answer ends where it goes on to something else.
STOPS = ["\n", "Question:", "Context:"]


def words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def f1(answer: str, truth: str) -> float:
    given, wanted = words(answer), words(truth)
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted)) if shared else 0.0


def answers(folder: Path, shots: list[dict], paragraphs: list[dict]) -> list[str]:
    """What several prompts begin with is computed once: the solved examples, and then each passage."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

    from kubetron_trainer.data.sft.squad import prompt_for

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    solved = "".join(
        f"{prompt_for(shot['context'], shot['qas'][0]['question'])} {shot['qas'][0]['answers'][0]['text']}\n"
        for shot in shots
    )
    opening = tokenizer(solved, return_tensors="pt").input_ids.long()
    opened = DynamicCache()
    if shots:
        model.base_model(opening, cache=opened)
    stop_ids = [number for token, number in tokenizer.get_vocab().items() if "Ċ" in token]  # a line's end
    found = []
    for paragraph in paragraphs:
        prompts = [prompt_for(paragraph["context"], each["question"]) for each in paragraph["qas"]]
        cut = prompts[0].rindex(" Question:")
        passage = tokenizer(prompts[0][:cut], return_tensors="pt").input_ids
        cache = copy.deepcopy(opened)
        model.base_model(passage, cache=cache)
        cache.batch_repeat_interleave(len(prompts))
        shared = torch.cat([opening, passage], 1).expand(len(prompts), -1)
        asked = tokenizer([prompt[cut:] for prompt in prompts], padding=True, return_tensors="pt")
        tokens = torch.cat([shared, asked.input_ids], 1)
        generated = model.generate(
            tokens,
            attention_mask=torch.cat([torch.ones_like(shared), asked.attention_mask], 1),
            cache=cache,
            do_sample=False,
            max_new_tokens=MAX_ANSWER_TOKENS,
            eos_token_id=[tokenizer.eos_token_id, *stop_ids],
            pad_token_id=tokenizer.eos_token_id,
        )
        texts = tokenizer.batch_decode(generated[:, tokens.size(1) :], skip_special_tokens=True)
        found += [re.split("|".join(STOPS), text)[0].strip() for text in texts]
    return found


def compare(contenders: dict[str, tuple[Path, list[dict]]], paragraphs: list[dict]) -> None:
    """Prints each one's scores, and how far the first leads it, with a 95% interval over the questions."""
    truths = [[answer["text"] for answer in each["answers"]] for part in paragraphs for each in part["qas"]]
    print(f"{len(truths)} questions on {len(paragraphs)} unseen passages", flush=True)
    first = []
    for name, (folder, shots) in contenders.items():
        pairs = list(zip(answers(folder, shots, paragraphs), truths, strict=True))
        scores = [100 * max(f1(answer, truth) for truth in wanted) for answer, wanted in pairs]
        exact = statistics.mean(100 * (words(answer) in map(words, wanted)) for answer, wanted in pairs)
        line = f"{name}: F1 {statistics.mean(scores):.1f}, exact {exact:.1f}"
        if first:
            leads = [ours - theirs for ours, theirs in zip(first, scores, strict=True)]
            margin = 1.96 * statistics.stdev(leads) / len(leads) ** 0.5
            line += f", behind by {statistics.mean(leads):.1f} ± {margin:.1f}"
        first = first or scores
        print(f"{line}\n  for example: {[(answer, wanted[0]) for answer, wanted in pairs[::30]]}", flush=True)
