import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from kubetron.cli.app import main
from kubetron.recipe import presets, yaml_io
from tests.support.recipes import EXAMPLE, resource, tiny

TEXT = EXAMPLE.read_text()


@pytest.fixture
def kubetron(monkeypatch, capsys):
    def call(*words, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["kubetron", *map(str, words)])
        data = stdin if isinstance(stdin, bytes) else yaml_io.dump_all(stdin).encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code or capsys.readouterr().out  # a message, or what was printed

    return call


def test_presets_lists_them_all(kubetron):
    assert [preset["name"] for preset in json.loads(kubetron("presets", "-o", "json"))] == list(
        presets.names()
    )
    assert "tp8 pp8 vp2 cp4 dp2" in kubetron("presets")
    assert "…" not in kubetron("presets")


def test_plan_gives_the_promised_keys(kubetron):
    plan = json.loads(kubetron("plan", EXAMPLE, "-o", "json", "--set", "optimizer.lr=1e-4"))
    assert plan["spec"]["optimizer"]["lr"] == 0.0001
    assert (plan["parameters"], plan["dataParallel"], plan["microbatches"]) == (230_080, 1, 2)
    assert [stage["parameters"] for stage in plan["stages"]] == [65_792, 65_856]
    assert "230,080 parameters" in kubetron("plan", EXAMPLE)


def test_a_recipe_is_judged_in_the_namespace_that_it_will_be_applied_in(kubetron):
    profile = resource({"defaults": {"storage": {"claimName": "runs"}}}, "default")
    recipe = resource(tiny(storage={"path": "team/sweep"}))
    both = [profile | {"kind": "TrainingProfile"}, recipe]
    assert "this recipe is in default" in kubetron("validate", "-", stdin=both)
    assert kubetron("validate", "-", "-n", "team", stdin=both) == "first is valid\n"
    assert kubetron("-n", "team", "validate", "-", stdin=both) == "first is valid\n"
    assert "team/sweep" in kubetron("plan", "-", "-n", "team", "-o", "json", stdin=both)
    rendered = yaml_io.load_all(kubetron("render", "-", "-n", "team", stdin=both))
    assert {body["metadata"]["namespace"] for body in rendered} == {"team"}
    assert "'A(' is not a legal name" in kubetron("validate", "-", "-n", "A(", stdin=both)
    recipe["metadata"]["namespace"] = "lab"
    assert "it is lab, not team" in kubetron("validate", "-", "-n", "team", stdin=both)


def test_the_order_of_overrides_does_not_matter(kubetron):
    overrides = ["--set=training.recompute.layers=2", "--set=training={recompute: {granularity: full}}"]
    recompute = json.loads(kubetron("plan", EXAMPLE, "-o", "json", *overrides))["spec"]["training"][
        "recompute"
    ]
    assert recompute == {"granularity": "full", "method": "uniform", "layers": 2}


@pytest.mark.parametrize(("flags", "kind"), [([], "JobSet"), (["--backend", "pytorchjob"], "PyTorchJob")])
def test_render_prints_the_objects(kubetron, flags, kind):
    objects = yaml_io.load_all(kubetron("render", EXAMPLE, *flags))
    beside = ["ConfigMap", "PersistentVolumeClaim", "Service", "NetworkPolicy"]
    assert [body["kind"] for body in objects] == [*beside, kind]


def test_a_profile_beside_the_recipe_applies_and_other_objects_are_passed_over(kubetron):
    profile = resource({"defaults": {"image": "platform:1"}}, "default") | {"kind": "TrainingProfile"}
    documents = [{"apiVersion": "v1", "kind": "Secret"}, profile, resource(tiny())]
    assert json.loads(kubetron("plan", "-", "-o", "json", stdin=documents))["spec"]["image"] == "platform:1"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        f"---\n{TEXT}---\n".encode(),
        TEXT.replace("3.0e-3", "3e-3").replace("steps: 100", "steps: 1e2").encode(),
        json.dumps(
            {"kind": "List", "items": [yaml_io.load_all(TEXT)[0] | {"status": {}}]}, indent="\t"
        ).encode(),
    ],
    ids=["bom", "utf-16", "crlf", "separators", "exponents", "a saved list"],
)
def test_a_file_reads_the_same_however_it_was_saved(kubetron, data):
    assert kubetron("plan", "-", "-o", "json", stdin=data) == kubetron("plan", EXAMPLE, "-o", "json")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "there is no TrainingRecipe in it"),
        (b"\x80\x81", "save it as YAML in UTF-8"),
        (b"a: [", "mend the YAML"),
        (b"preset: llama3_8b", "a document has no kind"),
        (b"kind: TrainingRecipe\nspec: &a {x: *a}", "refers to itself"),
        (f"{TEXT}  optimizer: {{lr: 1}}\n".encode(), "optimizer is given twice"),
        (
            f"{TEXT}optimizer: {{lr: 1}}\n".encode(),
            "optimizer: there is no such field here; indent it under spec",
        ),
        (TEXT.replace("v1alpha1", "v1").encode(), "use kubetron.dev/v1alpha1"),
        (TEXT.replace("TrainingRecipe", "Recipe").encode(), "there is no Recipe"),
        (TEXT.replace("name: tiny-llama", "name: Tiny_Llama").encode(), "metadata.name: 'Tiny_Llama'"),
        (f"{TEXT}  profile: other\n".encode(), "TrainingProfile 'other' is not given"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_it(kubetron, data, words):
    message = kubetron("validate", "-", stdin=data)
    assert message.startswith("standard input")
    assert words in message


def test_a_bad_recipe_exits_1_with_its_problems_on_standard_error():
    command = [sys.executable, "-c", "from kubetron.cli.app import main; main()", "validate", EXAMPLE]
    done = subprocess.run([*command, "--set", "model.kvHeads=3"], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert (
        "\nspec.model.kvHeads: 4 attention heads cannot be shared evenly by 3 key-value heads; use 2 or 4"
        in done.stderr
    )


def test_a_full_disk_gets_one_line():
    command = [sys.executable, "-c", "from kubetron.cli.app import main; main()", "plan", EXAMPLE]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode
    assert done.stderr.startswith("kubetron: No space left on device")
    assert "Traceback" not in done.stderr


def test_run_refuses_a_model_that_this_machine_cannot_hold(kubetron, tmp_path):
    spec = {"preset": "llama31_405b", "resources": {"device": "cpu"}}
    assert "shrink it for the CPU" in kubetron("run", "-", "--output", tmp_path, stdin=[resource(spec)])


def test_a_profiles_limits_are_checked_where_the_file_has_it(kubetron):
    spec = {"namespaces": ["team"], "allowed": {"images": ["ours/*"], "placers": ["kueue"]}}
    profile = resource(spec, "default") | {"kind": "TrainingProfile"}
    queued = resource(tiny(image="ours/trainer"))
    queued["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "team"}
    assert kubetron("validate", "-", stdin=[profile, queued]) == "first is valid\n"
    assert "namespace lab may not use" in kubetron("validate", "-", "-n", "lab", stdin=[profile, queued])
    answer = kubetron("validate", "-", stdin=[profile, resource(tiny(image="mine"))])
    assert ("does not allow mine" in answer, "auto means kubetron" in answer) == (True, True)


CHAIN = EXAMPLE.with_name("chain.yaml")


def test_a_chain_is_resolved_within_its_file_in_any_order(kubetron):
    backwards = yaml_io.load_all(CHAIN.read_bytes())[::-1]
    plans = json.loads(kubetron("plan", "-", "-o", "json", stdin=backwards))
    assert [plan["name"] for plan in plans] == ["tune", "long", "anneal", "pretrain"]
    assert plans[0]["spec"]["model"]["rope"]["base"] == 100_000
    assert plans[0]["spec"]["initFrom"]["checkpoint"] == "/claims/long-checkpoints/default/long"
    assert [body["kind"] for body in yaml_io.load_all(kubetron("render", CHAIN))].count("JobSet") == 4
    assert "pretrain waits for tune, which waits for long" in kubetron(
        "validate", CHAIN, "--set", "after=tune"
    )


def test_a_child_whose_parent_is_elsewhere_is_checked_in_its_own_fields(kubetron):
    child = [resource({"initFrom": {"recipe": "base"}})]
    assert kubetron("validate", "-", stdin=child) == "first is valid in its own fields\n"
    assert "did you mean steps?" in kubetron("validate", "-", "--set", "training.stepz=1", stdin=child)
    assert "inherits from recipe base, which is not given" in kubetron("plan", "-", stdin=child)


@pytest.mark.parametrize("flags", [[], ["--slurm", "--dry-run"]])
def test_run_says_what_to_write_in_place_of_a_chain(kubetron, tmp_path, flags):
    refusal = kubetron("run", CHAIN, "--output", tmp_path, *flags)
    assert "initFrom: {checkpoint: DIR}, where DIR is the --output of pretrain" in refusal
