"""transformers' own compiler of chat templates: Jinja's sandbox, with its filters and its settings."""

from collections.abc import Callable


def compile_chat_template(source: str) -> Callable[..., str]:
    """A function from a template's variables to its text.

    The public `render_jinja_template` passes on no function, so it could not be given another `strftime_now`.
    """
    from transformers.utils.chat_template_utils import _compile_jinja_template  # which imports no torch

    render: Callable[..., str] = _compile_jinja_template(source).render
    return render
