"""URLs in place of paths, and `objectStore`."""

from unittest.mock import Mock

import pytest

from kubetron.manifests.pod import pod_template
from kubetron.rules.storage import read_from_own_volume
from kubetron.slurm.script import gather_variables
from tests.support.recipes import launch_of, problems_of, recipe_of, tiny


def reading(path, **spec):
    return tiny(data={"format": "text", "sources": [{"path": path}], "tokenizer": {"type": "bytes"}}, **spec)


@pytest.mark.parametrize(
    "url",
    [
        *("s3://corpus", "s3://corpus/web/", "s3://cor.pus/year=2024/a?.parquet", "gs://a_b/me@home/**/*.gz"),
        *("az://corpus/a b/12:00.txt", "hf://datasets/team/web", "hf://datasets/team/web@v1/data/*.parquet"),
    ],
)
def test_a_url_is_a_source(url):
    assert launch_of(reading(url)).warnings == []


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3a://corpus/web", "s3a:// cannot be used here; use s3://, gs://, az:// or hf://datasets/"),
        ("S3://corpus/web", "S3:// cannot be used here"),
        ("https://example.com/a.jsonl", "https:// cannot be used here"),
        ("s3:///web", "it does not begin with a bucket's name"),
        ("s3://minio:9000/corpus/web", "a server's address goes in objectStore.endpoint"),
        ("s3://corpus/a//b", "its key has //"),
        ("s3://corpus/../b", "its key has //"),
        (" s3://corpus/web", "white space"),
        ("hf://team/web", "it names no data set"),
        ("hf://datasets/web", "it names no data set"),
        ("s3://me:hunter2@corpus/web", "the URL has a user"),
        ("s3://me:hunter2/x@corpus/web", "the URL has a user"),
        ("az://corpus/web?sv=1&sig=hunter2", "the URL has a user"),
        ("https://example.com/a?X-Amz-Signature=hunter2", "the URL has a user"),
    ],
)
def test_a_wrong_url_is_refused_and_not_repeated(url, words):
    (problem,) = problems_of(reading(url, evaluation={"testBatches": 1}))
    assert problem.startswith("spec.data.sources[0].path: ")
    assert (words in problem, "hunter2" in problem) == (True, False), problem


@pytest.mark.parametrize("endpoint", ["https://me:hunter2@minio", "me:hunter2@minio"])
def test_an_endpoint_with_a_password_is_refused_and_not_repeated(endpoint):
    (problem,) = problems_of(tiny(objectStore={"endpoint": endpoint}))
    assert (problem.startswith("spec.objectStore.endpoint: "), "hunter2" in problem) == (True, False)


def test_an_endpoint_that_no_url_would_use_draws_a_warning():
    (warning,) = launch_of(reading("gs://corpus", objectStore={"endpoint": "https://minio"})).warnings
    assert "only s3:// URLs go there" in warning


@pytest.mark.parametrize("field", ["huggingface", "checkpoint"])
def test_a_url_is_not_on_the_volume(field):
    assert read_from_own_volume(recipe_of(reading("s3://a/b", initFrom={field: "s3://runs/first"}))) == []


def test_the_secret_reaches_the_trainer_by_reference_beside_those_of_the_pod_template():
    own = {"configMapRef": {"name": "mine"}}
    containers = [{"name": "trainer", "envFrom": [own]}, {"name": "other", "image": "other"}]
    spec = tiny(objectStore={"secretName": "s3"}, podTemplate={"spec": {"containers": containers}})
    found = pod_template(launch_of(spec), "index")["spec"]["containers"]
    assert {each["name"]: each.get("envFrom") for each in found} == {
        "trainer": [own, {"secretRef": {"name": "s3"}}],
        "other": None,
    }


@pytest.mark.parametrize(("steps", "gib"), [(10, 100), (25_600, 400), (1_000_000, 1024)])
def test_the_default_claim_has_room_for_the_tokens_of_a_url(steps, gib):
    def size(path):
        data = {"format": "indexed", "sources": [{"path": path}]}
        training = {"steps": steps, "globalBatchSize": 512, "sequenceLength": 8192}
        spec = {"preset": "llama3_8b", "data": data, "training": training}
        return int(launch_of(spec).recipe.storage.size.removesuffix("Gi"))

    assert size("s3://corpus/web") - size("/data/web") == gib


def test_a_slurm_job_gets_the_shells_keys_in_place_of_the_secret():
    shell, job = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "OTHER": "c"}, Mock(variables=[])
    found = gather_variables(recipe_of(tiny(objectStore={"secretName": "s3"})), job, shell)
    assert found.from_shell == {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}
