"""Errors about data, and the names by which their messages call the settings to change."""

from typing import NamedTuple

from kubetron.huggingface.hub import TOKEN_FIELD
from kubetron.report import Cause
from kubetron_trainer.errors import TrainingError


def bad_data(message: str) -> TrainingError:
    return TrainingError(Cause.BAD_DATA, message)


class SettingNames(NamedTuple):
    """What the user calls each setting that the readers and the tokenizer may ask to change."""

    sources: str
    text_field: str
    tokenizer_path: str
    document_start: str
    document_end: str
    chat_format: str
    chat_template: str
    chat_template_arguments: str
    hub_token: str
    beside_tokenizer_path: str
    """What else to check when a local tokenizer does not load. It follows "check the path, "."""


RECIPE_FIELDS = SettingNames(
    sources="data.sources",
    text_field="data.textField",
    tokenizer_path="data.tokenizer.path",
    document_start="data.tokenizer.documentStart",
    document_end="data.tokenizer.documentEnd",
    chat_format="data.format: chat",
    chat_template="data.chatTemplate",
    chat_template_arguments="data.chatTemplateArguments",
    hub_token=TOKEN_FIELD,
    beside_tokenizer_path="the type, and `volumes`",
)
COMMAND_OPTIONS = SettingNames(
    sources="the inputs",
    text_field="--text-field",
    tokenizer_path="--tokenizer-path",
    document_start="--document-start",
    document_end="--document-end",
    chat_format="`data prepare --format chat`",
    chat_template="--chat-template",
    chat_template_arguments="--chat-template-arguments",
    hub_token="HF_TOKEN",
    beside_tokenizer_path="and --tokenizer",
)
