"""A launch's hash changes with each edit that matters, with nothing else, and tells no value of `env`."""

from dataclasses import replace

import pytest

from kubetron.controller.policy.launch_check import resolve_launch
from kubetron.recipe.merge import merge
from tests.unit.controller.recipes import Operator


def pin(value):
    return {"env": [{"name": "PIN", "value": value}]}


def hash_after(operator, **edit):
    return operator.edit("one", **edit).status.launch.hash


def test_a_value_of_env_cannot_be_guessed_from_the_hash():
    assert hash_after(Operator(), **pin("1234")) == hash_after(Operator(), **pin("1235"))


def test_another_value_is_another_launch_and_a_pause_is_not():
    operator = Operator()
    first, second = hash_after(operator, **pin("1234")), hash_after(operator, **pin("1235"))
    assert first != second == hash_after(operator, suspend=True) == hash_after(operator, suspend=False)
    assert operator.launches.frozen("uid-0").recipe.env[0].value == "1235"


@pytest.mark.parametrize("value", ["1234", "1235"])
def test_a_launch_whose_config_map_is_lost_keeps_its_hash_if_it_keeps_its_values(value):
    operator = Operator()
    before = hash_after(operator, **pin("1234"))
    operator.api.config_maps.clear()
    operator.restart()
    assert (hash_after(operator, **pin(value)) == before) == (value == "1234")


def test_an_upgrade_does_not_act_on_a_decay_that_was_accepted_as_no_edit():
    operator = Operator()
    operator.edit("one", training={"steps": 40})
    operator.train("one", 30)
    resource, frozen = operator.recipes["one"], operator.launches.frozen("uid-0")
    accepted = replace(resource, spec=merge(resource.spec, {"schedule": {"decaySteps": 40}}))
    assert resolve_launch(accepted, frozen, {}, ["job"]) is frozen
    assert resolve_launch(replace(accepted, generation=2), frozen, {}, ["job"]).sets_decay
