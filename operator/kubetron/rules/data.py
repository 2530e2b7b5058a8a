"""Rules for the data: its sources, splits, tokenizer and SFT formats.

Sources and the tokenizer must be fully named, and suit the model's family. Each split that is used must have
data, and held-out data must stay out of training.
"""

import posixpath
from collections.abc import Iterator
from pathlib import PurePosixPath

from kubetron.recipe.features import option_for_one_length
from kubetron.recipe.problems import Problem, either
from kubetron.recipe.schema.data import BYTES_VOCAB_SIZE, Data, Source, why_no_chat_argument
from kubetron.recipe.schema.data_paths import climbs_from_wildcard, split_named_by
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.urls import is_url
from kubetron.rules.base import Problems, rule

MIN_BERT_SEQUENCE = 8  # three special tokens, and enough of two sentences to mask one token
MIN_SFT_SEQUENCE = 4
MEGATRON_DOCUMENT_MASKS = ("reset_attention_mask", "reset_position_ids", "inter_document_masking")


@rule
def sources_are_named_one_way(recipe: Recipe) -> Problems:
    data = recipe.data
    lists = [name for name, sources in data.lists.items() if sources]
    ways = ["sources"] if data.sources else []
    ways += lists[:1]
    if data.blend_file:
        ways.append("blendFile")
    if not data.traits.has_sources and ways:
        yield Problem(
            "data.format",
            f"mock would ignore data.{ways[0]} and train on noise",
            f"use {either(recipe.model.traits.pretraining_formats)}, or remove the sources",
        )
    elif data.traits.has_sources and not ways and not data.is_on_the_hub:
        yield Problem(
            "data.sources", f"format {data.format} has nothing to read", "add one, as [{path: /data/web}]"
        )
    elif len(ways) > 1:
        yield Problem(f"data.{ways[1]}", f"data.{ways[0]} names the data too", "keep one of them")
    elif lists and not data.train:
        yield Problem("data.train", f"it is required beside data.{lists[0]}", "list the sources to train on")
    elif (lists or data.has_json_blend) and data.split != Data().split:
        yield Problem("data.split", f"with data.{ways[0]} each split has its own sources", "remove it")


@rule
def source_has_a_path_or_a_sample(recipe: Recipe) -> Problems:
    data = recipe.data
    for name, sources in (("sources", data.sources), *data.lists.items()):
        is_weighted = any(source.weight for source in sources)
        for index, source in enumerate(sources):
            field = f"data.{name}[{index}]"
            if bool(source.path) == bool(source.sample):
                yield Problem(field, "it needs either path or sample", "give one of them")
            elif source.sample and data.traits.has_neighbors:
                yield Problem(f"{field}.sample", "it has no neighbors", "give the path of an index")
            elif source.sample and data.traits.has_sources and not data.traits.is_text:
                kind = "examples" if data.is_sft else "indexed files"
                yield Problem(f"{field}.sample", f"it is text, not {kind}", "use format text")
            if is_weighted and not source.weight:
                yield Problem(f"{field}.weight", "other sources have a weight", "give all one, or none")


@rule
def retro_and_its_data_go_together(recipe: Recipe) -> Problems:
    traits, data = recipe.model.traits, recipe.data
    if traits.has_retrieval and data.traits.has_sources and not (data.traits.has_neighbors or data.is_sft):
        yield Problem(
            "data.format",
            f"{data.format} data has no neighbors for the {traits.name} family to read",
            "use retro, with data.retroIndex or an index of `kubetron data retro-index`",
        )
    elif not traits.has_retrieval and data.traits.has_neighbors:
        fix = f"use {either(traits.pretraining_formats)}"
        yield Problem("data.format", f"the {traits.name} family reads no neighbors", fix)


@rule
def retro_index_has_text_to_index(recipe: Recipe) -> Problems:
    data, needed = recipe.data, recipe.model.retro.neighbors
    if not data.retro_index:
        return
    if not data.traits.has_neighbors:
        yield Problem("data.retroIndex", f"format {data.format} has no neighbors", "remove it, or use retro")
    elif any(source.knn_map for sources in (data.sources, *data.lists.values()) for source in sources):
        yield Problem("data.retroIndex", "NeMo's files have their neighbors already", "remove it")
    elif (data.retro_index.neighbors or needed) < needed:
        message = f"model.retro.neighbors reads {needed}"
        yield Problem("data.retroIndex.neighbors", message, f"use at least {needed}, or remove it")


@rule
def cache_is_a_folder(recipe: Recipe) -> Problems:
    if recipe.data.cache and is_url(recipe.data.cache.path):
        yield Problem("data.cache.path", "tokens cannot be read from a bucket", "give a folder, or claimName")


@rule
def nemo_sources_are_whole(recipe: Recipe) -> Problems:
    data = recipe.data
    for name, sources in (("sources", data.sources), *data.lists.items()):
        for index, source in enumerate(sources):
            files = {"knnMap": source.knn_map, "retrievalSet": source.retrieval_set}
            given = [key for key, path in files.items() if path]
            field = f"data.{name}[{index}]"
            if given and not data.traits.has_neighbors:
                yield Problem(f"{field}.{given[0]}", f"format {data.format} has no neighbors", "remove it")
            elif len(given) == 1:
                other = "retrievalSet" if source.knn_map else "knnMap"
                yield Problem(
                    f"{field}.{other}",
                    f"it is required beside {given[0]}",
                    "give both for NeMo's files, or neither for an index of `kubetron data retro-index`",
                )


@rule
def dataset_options_are_honored(recipe: Recipe) -> Problems:
    traits, data = recipe.model.traits, recipe.data
    for name, value in recipe.megatron.dataset.items():
        field = f"megatron.dataset.{name}"
        if name in MEGATRON_DOCUMENT_MASKS:
            yield Problem(field, "data.documentMask takes its place", "remove it, and use that field")
        elif name not in traits.dataset_options:
            offered = " or ".join(traits.dataset_options)
            fix = f"use {offered}" if offered else "remove it"
            yield Problem(field, f"the {traits.name} family's data has no such setting", fix)
        elif name != "eod_mask_loss":
            is_share = type(value) in (int, float) and 0 <= value < 1
            if not is_share or (name == "masking_probability" and not value):
                yield Problem(field, f"{value!r} is not a usable probability", "use one such as 0.15")
        elif not isinstance(value, bool):
            yield Problem(field, f"{value!r} is not true or false", "use one of them")
        elif value and data.is_sft:
            yield Problem(field, f"with {data.format} data, only answers are learned", "remove it")
        elif value and (
            not data.traits.has_sources or "none" in (data.tokenizer.type, data.tokenizer.document_end)
        ):
            yield Problem(
                field, "no token is known to end a document", "remove it, or use real data and a tokenizer"
            )


@rule
def splits_in_use_have_data(recipe: Recipe) -> Problems:
    data, evaluation = recipe.data, recipe.evaluation
    if not data.split[0]:
        yield Problem(
            "data.split", "it leaves nothing to train on", "raise its first number, as in [98, 1, 1]"
        )
    for field, is_on, name in (
        ("everySteps", evaluation.every_steps, "validation"),
        ("testBatches", evaluation.test_batches, "test"),
    ):
        if is_on and not data.has_split(name):  # type: ignore[arg-type]
            way_out = f"list data.{name}" if data.train else "give it a share in data.split"
            yield Problem(f"evaluation.{field}", f"there is no {name} data", f"set it to 0, or {way_out}")


@rule
def held_out_data_is_not_trained_on(recipe: Recipe) -> Problems:
    data = recipe.data
    trained = [list(_names_that_include(source, data)) for source in data.train]
    named = {names[0]: index for index, names in enumerate(trained) if names}
    reached = {name: index for index, names in enumerate(trained) for name in names}
    for split, sources in (("validation", data.validation), ("test", data.test)):
        for index, source in enumerate(sources):
            names = list(_names_that_include(source, data))
            shared = [reached.get(name) for name in names[:1]] + [named.get(name) for name in names]
            if (other := next((each for each in shared if each is not None), None)) is not None:
                yield Problem(
                    f"data.{split}[{index}]",
                    f"it shares data with data.train[{other}], so the {split} loss would be too low",
                    "keep them apart, or use data.sources with data.split",
                )


def _names_that_include(source: Source, data: Data) -> Iterator[str]:
    """The source's own name, then each folder that would include it as a source."""
    if not source.path:
        if source.sample:
            yield f"sample: {source.sample}"
    elif data.traits.is_tokenized:
        path = posixpath.normpath(source.path)
        yield path[:-4] if path.endswith((".bin", ".idx")) else path
    else:
        yield (path := posixpath.normpath(source.path))
        for folder in PurePosixPath(path).parents:
            below = PurePosixPath(path).relative_to(folder)
            if below.parts[0].startswith("."):  # a folder passes over hidden names
                break
            if split_named_by(below) in (None, "train"):  # and held-out files, which the trainer checks
                yield str(folder)


@rule
def globs_stay_in_their_folder(recipe: Recipe) -> Problems:
    for name, sources in (("sources", recipe.data.sources), *recipe.data.lists.items()):
        for index, source in enumerate(sources):
            if climbs_from_wildcard(source.path or ""):
                yield Problem(
                    f"data.{name}[{index}].path", "it has .. after a wildcard", "write it without .."
                )


@rule
def data_fields_are_used(recipe: Recipe) -> Problems:
    data, evaluation = recipe.data, recipe.evaluation
    for name, sources, switch, is_on in (
        ("validation", data.validation, "everySteps", evaluation.every_steps),
        ("test", data.test, "testBatches", evaluation.test_batches),
    ):
        if sources and not is_on:
            message = f"it is not read while evaluation.{switch} is 0"
            yield Problem(f"data.{name}", message, "raise that, or remove the list", is_warning=True)
    if not data.traits.is_text and data.text_field != Data().text_field:
        yield Problem("data.textField", f"format {data.format} reads no text", "remove it", is_warning=True)


@rule
def tokenizer_is_usable(recipe: Recipe) -> Problems:
    tokenizer, vocab_size = recipe.data.tokenizer, recipe.model.vocab_size
    if tokenizer.has_files and not tokenizer.path:
        yield Problem(
            "data.tokenizer.path", f"it is required with type {tokenizer.type}", "give a hub id or a folder"
        )
    elif tokenizer.path and not tokenizer.has_files:
        yield Problem(
            "data.tokenizer.path",
            f"type {tokenizer.type} reads no files",
            "remove it, or use type huggingface, gpt2 or wordpiece",
        )
    elif tokenizer.type == "none" and recipe.data.traits.is_text and not recipe.model.traits.is_masked_lm:
        yield Problem(
            "data.tokenizer.type", "text needs a tokenizer", "use bytes, or huggingface with a path"
        )
    if tokenizer.lowercase is not None and tokenizer.type != "wordpiece":
        yield Problem("data.tokenizer.lowercase", "only type wordpiece has this choice", "remove it")
    if tokenizer.type == "bytes" and vocab_size < BYTES_VOCAB_SIZE:
        yield Problem(
            "model.vocabSize",
            f"{vocab_size} is less than the tokenizer's 256 bytes + 1 end of document = {BYTES_VOCAB_SIZE}",
            f"use at least {BYTES_VOCAB_SIZE}",
        )


@rule
def document_tokens_take_effect(recipe: Recipe) -> Problems:
    data = recipe.data
    for field in (f"data.tokenizer.{name}" for name in data.tokenizer.documents):
        if data.tokenizer.type == "none":
            yield Problem(field, "type none has no tokens", "remove it, or name the tokenizer")
        elif recipe.model.traits.is_masked_lm:
            yield Problem(field, "BERT puts [CLS] and [SEP] around its sentences", "remove it")
        elif data.traits.has_template:
            yield Problem(field, "the chat template opens and ends a conversation", "remove it")
        elif data.traits.has_neighbors:
            yield Problem(field, "an index has its tokens already", "remove it")
    if data.is_sft and not data.traits.has_template and data.tokenizer.document_end == "none":
        yield Problem("data.tokenizer.documentEnd", "the model would not learn to stop", "name a token")


@rule
def bert_can_mask_its_data(recipe: Recipe) -> Problems:
    if not recipe.model.traits.is_masked_lm:
        return
    if recipe.data.traits.has_sources and recipe.data.tokenizer.type != "wordpiece":
        yield Problem(
            "data.tokenizer.type",
            "BERT masks whole words, and needs [CLS], [SEP] and [MASK]",
            "use wordpiece, with a path",
        )
    if recipe.training.sequence_length < MIN_BERT_SEQUENCE:
        yield Problem(
            "training.sequenceLength",
            "it leaves BERT no room for two sentences",
            f"use at least {MIN_BERT_SEQUENCE}",
        )


@rule
def sft_suits_the_model(recipe: Recipe) -> Problems:
    data = recipe.data
    if not data.is_sft:
        return
    if not recipe.model.traits.supports_sft:
        fix = f"use {either(recipe.model.traits.pretraining_formats)}"
        yield Problem("data.format", f"{data.format} is for the gpt family", fix)
    elif data.tokenizer.type == "none":
        yield Problem(
            "data.tokenizer.type", f"{data.format} needs a tokenizer", "use huggingface, with a path"
        )
    elif data.traits.has_template and data.tokenizer.type != "huggingface":
        message = f"chat needs a chat template, and {data.tokenizer.type} has none"
        yield Problem("data.tokenizer.type", message, "use huggingface, with a path")
    if recipe.model.mtp.layers and not recipe.peft.is_on:  # LoRA has a rule of its own
        yield Problem("model.mtp.layers", f"prediction layers do not train on {data.format} data", "use 0")
    if recipe.model.moe.capacity_factor:
        message = f"the padding of {data.format} data would use up the experts' capacity"
        yield Problem("model.moe.capacityFactor", message, "use 0")
    if recipe.training.sequence_length < MIN_SFT_SEQUENCE:
        message = "it leaves no room for a prompt and its answer"
        yield Problem("training.sequenceLength", message, f"use at least {MIN_SFT_SEQUENCE}")


@rule
def chat_template_takes_effect(recipe: Recipe) -> Problems:
    data = recipe.data
    given = {"chatTemplate": data.chat_template, "chatTemplateArguments": data.chat_template_arguments}
    for field, value in given.items():
        if value and not data.traits.has_template:
            yield Problem(f"data.{field}", f"format {data.format} has no template", "remove it, or use chat")
    if any(tag in (data.chat_template or "") for tag in ("{{", "{%")):
        yield Problem("data.chatTemplate", "it is Jinja, and not a path", "save it in a file, and name that")
    for name in data.chat_template_arguments or {}:
        if reason := why_no_chat_argument(name):
            yield Problem(f"data.chatTemplateArguments.{name}", reason, "remove it")


@rule
def hub_data_comes_split(recipe: Recipe) -> Problems:
    if recipe.data.is_on_the_hub and recipe.data.split != Data().split:
        yield Problem("data.split", "the hub's SQuAD has its own splits", "remove it, or give data.sources")


@rule
def packing_has_examples_and_room(recipe: Recipe) -> Problems:
    data, size = recipe.data, recipe.parallelism.context
    if data.packing and not data.is_sft:
        yield Problem("data.packing", f"format {data.format} has no examples to pack", "remove it")
    elif data.packing and size > 1 and (option := option_for_one_length(recipe)):
        yield Problem(
            "data.packing",
            f"over {size} context-parallel ranks packed sequences vary in length, and {option} cannot",
            "do without one of the three",
        )
