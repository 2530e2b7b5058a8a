"""Small tokenizers of each kind, saved as Hugging Face's repositories hold them."""

import json
from pydoc_data.topics import topics

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from kubetron.recipe.schema import data
from kubetron_trainer.data.tokenizer import load_tokenizer

PROSE = topics["assignment"][:3000]
LETTERS = ["\u2581", "\n", *map(chr, range(33, 127))]


def byte_level(*special, opening=None, merges=(("t", "h"), ("th", "e"), ("Ġ", "the"))):
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    rules = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, list(merges)))
    rules.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    rules.decoder = decoders.ByteLevel()
    rules.add_special_tokens(list(special))
    if opening:
        tokens = [(opening, rules.token_to_id(opening))]
        rules.post_processor = processors.TemplateProcessing(f"{opening} $A", special_tokens=tokens)
    return rules


def sentencepiece():
    """As Llama 2's tokenizer.json is, whose normalizer transformers' class puts aside."""
    merges = [("\u2581", "O"), ("<", "/"), ("</", "s"), ("</s", ">")]
    words = ["<unk>", "<s>", "</s>", *LETTERS, "\u2581O", "</", "</s"]
    rules = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, merges, unk_token="<unk>"))
    rules.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    rules.add_special_tokens(words[:3])
    return rules


def unigram():
    """As T5's is: its special tokens are also its likeliest pieces."""
    rules = Tokenizer(
        models.Unigram([("<unk>", 0), ("<s>", 0), ("</s>", 0), *((each, -5) for each in LETTERS)], 0)
    )
    rules.normalizer = normalizers.Lowercase()
    rules.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    rules.add_special_tokens([AddedToken(token, normalized=True) for token in ("<unk>", "<s>", "</s>")])
    return rules


def word_level(*words):
    words = ["<unk>", "<s>", "</s>", *words]
    rules = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    rules.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    rules.add_special_tokens(words[:3])
    return rules


def save(folder, rules, **settings):
    """Returns the `data.tokenizer` that names it."""
    folder.mkdir(exist_ok=True)
    rules.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    return {"type": "huggingface", "path": str(folder)}


def loaded(chosen, **fields):
    return load_tokenizer(data.Tokenizer.model_validate(chosen | fields))


def added_by_settings(first, *tokens):
    """The settings that add ordinary tokens which tokenizer.json lacks."""
    entries = {first + at: {"content": token, "special": False} for at, token in enumerate(tokens)}
    return {"added_tokens_decoder": entries}
