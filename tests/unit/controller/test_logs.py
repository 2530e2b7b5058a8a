"""In a process of its own, since the log's set-up is global."""

import json
import re
import sys

import pytest

from tests.support.cluster import command

PROGRAM = """
import asyncio, logging, sys, threading, warnings
from kubetron.controller.logs import about, configure_logging
from kubetron.recipe.launch import Owner

configure_logging(*sys.argv[1:])
log = logging.getLogger("kubetron.test")

async def reconcile(name):
    with about(Owner(name=name, namespace="team", uid=name)):
        await asyncio.sleep(0)
        await asyncio.to_thread(log.info, 'of "%s"\\n100%%', name)

async def main():
    await asyncio.gather(reconcile("first"), reconcile("second"))

asyncio.run(main())
log.debug("of nobody")
for kind in ("TrainingRecipe", "Pod"):
    reference = {"kind": kind, "namespace": "team", "name": "third"}
    logging.getLogger("kopf.objects").error(kind, extra={"k8s_ref": reference})
logging.getLogger("kopf.objects").info("a watch event")
logging.getLogger("aiohttp.access").info("a probe")
logging.getLogger("aiohttp.server").error("a request")
logging.getLogger("kubernetes.client.rest").debug("a secret")
warnings.warn("a warning")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
raise ExceptionGroup("tasks", [KeyError("the cause")])
"""


def log_of(*settings):
    done = command(sys.executable, "-c", PROGRAM, *settings, check=False)
    assert done.returncode == 1
    return done.stderr


@pytest.fixture(scope="module")
def lines():
    return [json.loads(line) for line in log_of("json", "debug").splitlines()]


def test_a_line_names_the_run_of_its_own_task_or_of_kopfs_object(lines):
    named = {
        line["message"]: (line["recipe_namespace"], line["recipe"]) for line in lines if "recipe" in line
    }
    assert named == {
        'of "first"\n100%': ("team", "first"),
        'of "second"\n100%': ("team", "second"),
        "TrainingRecipe": ("team", "third"),
    }
    assert all(re.fullmatch(r"[-\d]{10}T[:\d]{8}\.\d{3}Z", line["time"]) for line in lines)


def test_libraries_log_in_json_too_but_neither_chatter_nor_the_bodies_of_answers(lines):
    assert [(line["logger"], line["level"]) for line in lines[2:-2]] == [
        ("kubetron.test", "debug"),
        ("kopf.objects", "error"),
        ("kopf.objects", "error"),
        ("aiohttp.server", "error"),
        ("py.warnings", "warning"),
    ]


def test_a_crash_is_one_line_with_the_whole_exception(lines):
    thread, process = lines[-2:]
    assert "ZeroDivisionError" in thread["exception"]
    assert process["level"] == "critical"
    assert re.search(
        r"Traceback.*ExceptionGroup: tasks.*KeyError: 'the cause'", process["exception"], re.DOTALL
    )


def test_text_names_the_run_too_and_keeps_to_its_level():
    text = log_of("text", "info")
    assert 'INFO kubetron.test [team/first]: of "first"' in text
    assert "KeyError: 'the cause'" in text
    assert "of nobody" not in text
