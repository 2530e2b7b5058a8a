"""Reads `format: chat` for a run."""

from dataclasses import replace

from kubetron_trainer.data.chat.encoder import ChatEncoder
from kubetron_trainer.data.chat.template import ChatTemplates
from kubetron_trainer.data.sft.builder import SftSplitBuilder
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.data.types import Splits


class ChatSplitBuilder(SftSplitBuilder):
    """Builds the splits of conversations, with the templates that the recipe chooses."""

    def encoder(self, tokenizer: TextTokenizer) -> ChatEncoder:
        data = self.recipe.data
        path = data.chat_template and self.remote.file(data.chat_template)
        templates = ChatTemplates.chosen(tokenizer, path, data.chat_template_arguments or {})
        self._own_templates = templates.sources if templates.sources != tokenizer.chat_templates else None
        return ChatEncoder(tokenizer, templates)

    def build(self) -> Splits:
        return replace(super().build(), chat_templates=self._own_templates)
