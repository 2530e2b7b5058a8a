"""Edits of a run that has made steps, and what the status says of one that goes on from another's."""

import pytest
from rich.console import Console

from kubetron.cli.options import ClusterTarget
from kubetron.cli.views import status as view
from kubetron.controller.policy.observation import Action
from kubetron.report import Activity, Cause, Outcome, SavedCheckpoint
from tests.unit.controller.recipes import Operator
from tests.unit.controller.runs import START

TEXT = {"format": "text", "sources": [{"path": "/data/a.txt"}], "tokenizer": {"type": "bytes"}}
CHAT = TEXT | {"format": "chat", "tokenizer": {"type": "huggingface", "path": "/data/tokenizer"}}
OTHER_DATA = {"data": {"sources": [{"path": "/data/b.txt"}]}}
NEW_RATE = {"optimizer": {"lr": 0.5}}
GOES_ON = "it goes on from step 40 of an earlier recipe, one: optimizer.lr was 0.1 and is now 0.5"


def steps(count):
    return {"training": {"steps": count}}


def launched(**sections):
    operator = Operator()
    operator.edit("one", **{"data": TEXT, "initFrom": {"checkpoint": "/data/base"}, **steps(40)} | sections)
    return operator


def finished(**sections):
    operator = launched(**sections)
    operator.train("one", 40, 40, outcome=Outcome.SUCCEEDED)
    return operator


def page(operator):
    console = Console(width=1000)
    with console.capture() as captured:
        console.print(view.page(operator.recipes["one"], ClusterTarget(), operator.now))
    return [line.strip() for line in captured.get().splitlines()]


@pytest.mark.parametrize("is_suspended", [False, True])
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (NEW_RATE, "optimizer.lr was 0.0003 and is now 0.5"),
        ({"training": {"seed": 7}}, "training.seed was"),
        (OTHER_DATA, "/data/b.txt"),
        (NEW_RATE | {"export": {"format": "huggingface"}}, "optimizer.lr was"),
        (steps(20), "it ends at step 20, and 40 steps are made"),
        (
            {"initFrom": {"checkpoint": "/data/other"}} | steps(60),
            "initFrom.checkpoint was /data/base and is now /data/other",
        ),
    ],
)
def test_an_edit_that_a_finished_run_would_not_train_is_refused(edit, words, is_suspended):
    operator = finished()
    before = operator.edit("one", suspend=is_suspended).status
    refusal = operator.ask("one", **edit)
    assert words in refusal
    assert "to start afresh, use a new recipe with another storage.path" in refusal

    decision = operator.edit("one", **edit)
    status = decision.status
    assert (decision.action, status.condition("Validated").message) == (Action.NONE, refusal)
    assert (status.phase, status.launch, status.progress) == ("Succeeded", before.launch, before.progress)
    assert status.condition("Succeeded").message == before.message


@pytest.mark.parametrize(
    ("edit", "reopens"),
    [
        (steps(60) | NEW_RATE | OTHER_DATA | {"resources": {"nodes": 2}}, True),
        ({"export": {"format": "huggingface"}}, True),
        ({"image": "newer:2", "attempt": 3, "env": [{"name": "A", "value": "b"}]}, False),
        ({"resources": {"nodes": 2}, "checkpoint": {"keepLast": 9}, "logging": {"everySteps": 5}}, False),
    ],
)
def test_more_steps_an_export_and_what_has_no_part_in_training_are_taken(edit, reopens):
    operator = finished(storage={"claimName": "runs"})
    assert operator.ask("one", **edit) is None
    assert (operator.edit("one", **edit).action is Action.START) == reopens


def test_a_live_run_may_end_sooner_but_not_before_the_step_that_it_has_reached():
    operator = launched()
    assert operator.ask("one", initFrom={"checkpoint": "/data/other"}) is None
    operator.train("one", 30)
    assert "30 steps are made" in operator.ask("one", **steps(29))
    assert "spec.initFrom" in operator.ask("one", initFrom={"checkpoint": "/data/other"})
    assert [operator.ask("one", **edit) for edit in (steps(30), steps(31) | NEW_RATE)] == [None, None]


@pytest.mark.parametrize(("cause", "least"), [(Cause.OUT_OF_MEMORY, 20), (Cause.DIVERGED, 1)])
def test_a_failed_run_counts_only_the_steps_that_it_is_sure_to_resume_from(cause, least):
    operator = launched()
    operator.train("one", 30, 20, cause, outcome=Outcome.FAILED)
    assert operator.ask("one", **steps(least + 1), **NEW_RATE) is None
    for edit in (steps(15), {"initFrom": {"checkpoint": "/data/other"}}):
        assert (operator.ask("one", **edit) is None) == (cause is Cause.DIVERGED)


def test_an_edit_is_compared_with_what_was_trained_and_not_with_the_edit_before():
    operator = finished()
    operator.edit("one", **steps(60), **NEW_RATE)
    operator.edit("one", **steps(70))
    operator.train("one", 45, None, Cause.OUT_OF_MEMORY, outcome=Outcome.FAILED)
    operator.restart()
    assert "optimizer.lr was 0.0003" in operator.ask("one", **steps(40))
    assert operator.ask("one", **steps(40), optimizer={"lr": 3e-4}) is None

    operator.edit("one", attempt=1)
    operator.train("one", 50, 50)
    assert operator.ask("one", **steps(50)) is None
    operator.edit("one", attempt=2)
    assert len(operator.api.config_maps) == 2


def test_epochs_count_by_the_steps_that_they_came_to():
    operator = launched(data=CHAT, training={"epochs": 2})
    operator.train("one", 60)  # of 100
    assert "it ends at step 50, and 60" in operator.ask("one", training={"epochs": 1})
    assert operator.ask("one", training={"epochs": 1}, **OTHER_DATA) is None
    assert operator.ask("one", **NEW_RATE) is None

    operator.train("one", 100, 100, outcome=Outcome.SUCCEEDED)
    assert "raise training.epochs" in operator.ask("one", **NEW_RATE)
    assert "it ends at step 50" in operator.ask("one", training={"epochs": 1})
    assert operator.ask("one", training={"epochs": 3}, **NEW_RATE) is None


@pytest.mark.parametrize("edit", [OTHER_DATA, {"data": {"revision": 1}}])
def test_other_data_reopens_a_run_that_has_made_its_epochs(edit):
    operator = launched(data=CHAT, training={"epochs": 1})
    operator.train("one", 100, 100, outcome=Outcome.SUCCEEDED)
    assert operator.ask("one", **edit) is None
    assert operator.edit("one", **edit).status.phase != "Succeeded"


def test_tokens_count_by_the_steps_that_they_came_to():
    operator = launched(training={"tokens": 2e6})
    operator.train("one", 60)  # of 100
    assert "it ends at step 50, and 60" in operator.ask("one", training={"tokens": 1e6})
    operator.train("one", 100, 100, outcome=Outcome.SUCCEEDED)
    assert "raise training.tokens" in operator.ask("one", **NEW_RATE)
    assert operator.edit("one", training={"tokens": 3e6}).status.phase != "Succeeded"


@pytest.mark.parametrize(
    "edit",
    [{"initFrom": {"checkpoint": "/data/other"}}, {"model": {"layers": 2}}, {"storage": {"path": "new"}}],
)
def test_a_run_that_its_folder_turns_away_may_be_corrected_in_any_field(edit):
    operator = launched()
    operator.train("one", None, 40, Cause.FOLDER_MISMATCH, outcome=Outcome.FAILED)
    (advice,) = (line for line in page(operator) if line.startswith("Next"))
    assert ("storage.path" in advice, "attempt" in advice) == (True, False)
    decision = operator.edit("one", **edit)
    assert decision.action is Action.START
    assert decision.status.folder.path == edit.get("storage", {"path": "team/one"})["path"]


def test_the_status_says_first_and_for_good_that_a_run_went_on_from_anothers_checkpoint():
    operator = launched(**steps(60))
    first = operator.train("one", None, 40, activity=Activity.LOADING, continuation=GOES_ON)
    assert first.status.message == f"{GOES_ON}; loading a checkpoint"
    assert ("Continued", GOES_ON) in [(event.reason, event.message) for event in first.events]

    operator.restart()
    later = operator.train("one", 50)
    assert later.status.message == f"{GOES_ON}; training on 1 pod"
    assert [event.reason for event in later.events] == ["Training"]
    operator.train("one", 60, 60, outcome=Outcome.SUCCEEDED)
    assert operator.reconcile("one").status.message.startswith(f"{GOES_ON}; trained to step 60; ")
    assert page(operator)[1] == f"Continued   {GOES_ON}"
    assert view.change_lines(operator.recipes["one"])[0] == f"Continued: {GOES_ON}"


@pytest.mark.parametrize(
    "sign", [{"continuation": GOES_ON}, {"checkpoint": SavedCheckpoint(step=40, path="/runs/x", time=START)}]
)
def test_a_recipe_that_finds_its_work_done_says_that_it_made_no_step(sign):
    message = (
        launched().train("one", 40, 40, outcome=Outcome.SUCCEEDED, kept_seconds=0, **sign).status.message
    )
    assert "no step was made" in message
    assert "trained 40 steps" not in message


def test_that_it_made_no_step_is_not_said_of_a_recipe_that_is_then_given_more():
    operator, saved = launched(), SavedCheckpoint(step=40, path="/runs/x", time=START)
    done = {"outcome": Outcome.SUCCEEDED, "kept_seconds": 0, "checkpoint": saved}
    operator.train("one", 40, continuation="no step is made", **done)
    assert "no step" not in operator.edit("one", **steps(60)).status.message
    assert operator.train("one", 41, continuation=GOES_ON).status.continuation == GOES_ON


def test_setting_the_decay_that_was_derived_launches_again_since_it_replaces_a_checkpoints():
    operator = launched()
    before = operator.train("one", 30).status.launch.hash
    assert operator.edit("one", schedule={"decaySteps": 40}).status.launch.hash != before


def test_the_warning_that_a_run_waits_for_its_folder_goes_when_it_has_it():
    operator = launched()
    warnings = ["another run is using /runs/team/one; this one waits for it to end", "something else"]
    assert (
        operator.train("one", None, activity=Activity.JOINING, warnings=warnings).status.warnings[-2:]
        == warnings
    )
    left = operator.train("one", 1, warnings=warnings).status.warnings
    assert [text in left for text in warnings] == [False, True]
