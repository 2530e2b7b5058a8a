"""No value of `env` is written down or repeated, whatever its name."""

import json
import re

import pytest
from typer.testing import CliRunner

from kubetron.cli.app import app
from kubetron.cli.options import UsageError
from kubetron.recipe import yaml_io
from kubetron.recipe.launch import Launch
from tests.support.recipes import launch_of, problems_of, recipe_of, resource, tiny


def env(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def in_containers(variables):
    containers = [{"name": "trainer", "env": variables}]
    return {
        "spec": {"containers": containers, "initContainers": [{"name": "a", "image": "a", "env": variables}]}
    }


def kubetron(*words, documents):
    return CliRunner().invoke(app, words, input=yaml_io.dump_all(documents), catch_exceptions=False)


def test_the_public_launch_has_every_name_and_no_value():
    profile = {"defaults": {"env": env(PROXY="hush"), "podTemplate": in_containers(env(THEIRS="hush"))}}
    spec = tiny(env=env(**{"a b": "hush"}, EMPTY=""), podTemplate=in_containers(env(OURS="hush")))
    launch = launch_of(spec, profile)
    public = json.dumps(launch.to_public_json())
    assert "hush" not in public + json.dumps(launch.as_resource()) + repr(launch.recipe.env)
    assert all(name in public for name in ("PROXY", "THEIRS", "OURS"))
    assert Launch.parse(public).identity == launch.identity
    assert [variable.to_json() for variable in recipe_of(launch.as_resource()["spec"]).env] == [
        {"name": "PROXY", "valueFrom": {"secretKeyRef": {"name": "first-env", "key": "PROXY"}}},
        {"name": "a b", "valueFrom": {"secretKeyRef": {"name": "first-env", "key": "a_b"}}},
        {"name": "EMPTY", "value": ""},
    ]


def test_a_slurm_script_has_no_hash_from_which_a_value_could_be_guessed():
    def script(value):
        documents = [resource(tiny(env=env(PIN=value), schedule={"decaySteps": 3}))]
        answer = kubetron("run", "-", "--output=/runs/first", "--slurm", "--dry-run", documents=documents)
        return re.sub(r'"uid":"[^"]*"', "", answer.stdout)

    assert script("1234") == script("1235")
    assert re.search(r'"hash":"\w+-d"', script("1234"))


def test_a_folders_recipe_does_not_run_without_its_values(tmp_path):
    stored = launch_of(tiny(env=env(NEVER_EXPORTED="hush"))).as_resource()
    with pytest.raises(UsageError, match=r"spec.env: NEVER_EXPORTED .* export it"):
        kubetron("run", "-", f"--output={tmp_path}", documents=[stored])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", "hush"),
        ("AWS_SECRET_ACCESS_KEY", "hush/+"),
        ("db_password", "hush"),
        ("PLAIN", "hf_hush" + "a" * 30),
        ("HTTPS_PROXY", "http://me:hush@proxy:80"),
    ],
)
def test_a_token_draws_a_warning_that_does_not_repeat_it(name, value):
    variables = env(**{name: value})
    profile = resource({"defaults": {"env": variables}}, "default") | {"kind": "TrainingProfile"}
    for document in (
        resource(tiny(env=variables)),
        resource(tiny(podTemplate=in_containers(variables))),
        profile,
    ):
        answer = kubetron("validate", "-", documents=[document])
        assert answer.exit_code == 0
        assert f"env: {name} looks like a token" in answer.stderr
        assert "hush" not in answer.output


def test_settings_draw_no_such_warning():
    settings = env(TOKENIZERS_PARALLELISM="false", MAX_TOKENS="100000", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    settings += env(
        GOOGLE_APPLICATION_CREDENTIALS="/etc/key.json", HF_TOKEN="$(OTHER)", URL="http://proxy:80/a@b"
    )
    assert launch_of(tiny(env=settings)).warnings == []


@pytest.mark.parametrize(
    "written",
    [
        "{A: hush}",
        "A=hush",
        "[A=hush]",
        "[{name: A=hush}]",
        "[{name: A, value: 8675309}]",
        "[{name: A, value: [hush]}]",
        "[{name: A, value:hush}]",
        "[{name: A, value: a,hush}]",
        "[{name: A, valueFrom: hush}]",
        "[{name: A, value: hush, valueFrom: {}}]",
    ],
)
def test_no_error_repeats_a_value(written):
    (variables,) = yaml_io.load_all(written)
    errors = problems_of(tiny() | {"env": variables}) + problems_of(
        tiny(), {"defaults": {"env": [variables]}}
    )
    with pytest.raises(UsageError) as raised:
        kubetron("validate", "-", f"--set=env={written}", documents=[resource(tiny())])
    for error in (*errors, str(raised.value)):
        assert "env" in error
        assert "hush" not in error
        assert "8675309" not in error
