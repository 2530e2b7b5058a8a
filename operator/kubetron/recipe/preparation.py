"""What `kubetron data prepare` asks of the trainer."""

from kubetron.recipe.data import Tokenizer
from kubetron.recipe.section import Count, Section


class Preparation(Section):
    output: str
    tokenizer: Tokenizer
    text_field: str
    sentences: bool
    workers: Count
    overwrite: bool
