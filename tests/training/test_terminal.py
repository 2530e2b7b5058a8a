"""`kubetron run` on a terminal."""

import json

from tests.support.metrics import read_metrics
from tests.support.recipes import resource, tiny
from tests.support.terminal import CTRL_C, on_terminal
from tests.support.viewer import KUBETRON


def test_a_terminal_gets_a_bar_and_ctrl_c_still_saves(tmp_path):
    recipe, folder = tmp_path / "recipe.json", tmp_path / "run"
    recipe.write_text(json.dumps(resource(tiny(training={"steps": 1_000_000}))))
    with on_terminal(KUBETRON, "run", recipe, "--output", folder) as terminal:
        terminal.wait_for(r"░  \d+/1,000,000  0%  loss \d\.\d{4}  \d+ .* left")
        terminal.press(CTRL_C)
        assert terminal.exit_code() == 143
    assert f"kubetron: stopped; step {max(read_metrics(folder))} is in {folder}" in terminal.text
