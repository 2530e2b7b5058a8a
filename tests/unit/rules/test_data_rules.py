"""What the data rules let pass, with or without a warning."""

import pytest

from tests.support.recipes import launch_of, tiny


def lists(kind="text", **paths):
    named = {name: [{"path": path}] for name, path in paths.items()}
    return {"format": kind, "tokenizer": {"type": "bytes"}} | named


@pytest.mark.parametrize(
    ("kind", "held_out"), [("text", "/a/web2"), ("text", "/a/web/.held/x"), ("indexed", "/a/web/held")]
)
def test_paths_that_only_look_nested_are_accepted(kind, held_out):
    spec = tiny(data=lists(kind, train="/a/web", validation=held_out), evaluation={"everySteps": 1})
    assert launch_of(spec).warnings == []


@pytest.mark.parametrize(
    ("data", "beginning"),
    [
        (lists(train="/a", validation="/b"), "validation: it is not read while evaluation.everySteps is 0"),
        (lists(train="/a", test="/b"), "test: it is not read while evaluation.testBatches is 0"),
        (lists("indexed", train="/a") | {"textField": "body"}, "textField: format indexed reads no text"),
    ],
)
def test_what_would_be_ignored_draws_a_warning(data, beginning):
    (warning,) = launch_of(tiny(data=data, evaluation={"everySteps": 0})).warnings
    assert warning.startswith(f"spec.data.{beginning}")
