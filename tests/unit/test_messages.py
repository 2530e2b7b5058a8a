"""Any text in the source may reach a recipe's status or an event, so none has the project's private words.

Docstrings and log lines are left out, and so are the modules that only a command's user hears from.
"""

import ast
import re

import pytest

from kubetron.objects.status import Reason
from kubetron.report import Cause
from tests.support.recipes import ROOT

PACKAGES = (ROOT / "operator" / "kubetron", ROOT / "trainer_image" / "kubetron_trainer")
ONLY_FOR_COMMANDS = (
    *("kubetron/cli/", "kubetron/generate/", "kubetron/slurm/", "kubetron/controller/settings.py"),
    *("kubetron_trainer/doctor/", "kubetron_trainer/show/", "kubetron_trainer/export/command.py"),
    "kubetron_trainer/launcher/main.py",
)
# These serve a command too, and name its options when that has called them.
WITH_OPTIONS = (
    *("kubetron_trainer/data/prepare.py", "kubetron_trainer/data/chat/prepare.py"),
    *("kubetron_trainer/data/errors.py", "kubetron_trainer/families/retro/"),
)
PRIVATE_WORD = re.compile(
    r"(?<![\w./`-])(launchers?|gangs?|generations?|leaders?|followers?|agents?|tickets?|placer|roster|fence)(?![\w./`-])"
    r"|\w\(s\)"
)
OPTION = re.compile(r"(?<!\S)--[a-z]")
SHELL_VARIABLE = re.compile(r"\$[A-Z]{2}")
EXCEPTIONS = {
    "use another --output",  # chosen off a cluster alone
    "check that it has --enable-provisioning-requests, and knows the class {}",  # the autoscaler's
    "generation {}",  # what a key is derived from
}


def texts_in(node):
    """The strings of several words, with `{}` for what is filled in."""
    match node:
        case ast.Expr(value=ast.Constant()) | ast.Call(func=ast.Attribute(value=ast.Name(id="logger"))):
            return
        case ast.Constant(value=str(text)) if " " in text:
            yield text
        case ast.JoinedStr(values=parts):
            yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in parts)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from texts_in(child)


def fault_of(text, module):
    if " " not in text or text in EXCEPTIONS:
        return None
    if PRIVATE_WORD.search(text):
        return "a private word"
    if SHELL_VARIABLE.search(text):
        return "a shell's variable, which a recipe does not expand"
    if OPTION.search(re.sub("`.*?`", "", text)) and not module.startswith(WITH_OPTIONS):
        return "an option without its command, which nobody has typed on a cluster"
    if "kubectl " in text and module.startswith("kubetron_trainer/"):
        return "kubectl, which is of no use under `kubetron run` or Slurm"
    return None


@pytest.mark.parametrize(
    ("code", "is_faulty"),
    [
        ('f"{joined} of {nodes} launchers have joined"', True),
        ('f"training on {nodes} pod(s)"', True),
        ('"give another --output"', True),
        ('"run kubectl delete pod"', True),
        ('"set scheduling.placer, or raise recovery.gangSeconds"', False),
        ('"`kubetron export --step` takes one"', False),
        ('logger.info("generation %d begins", number)', False),
    ],
)
def test_the_scan_finds_what_it_is_for(code, is_faulty):
    found = [fault_of(text, "kubetron_trainer/any.py") for text in texts_in(ast.parse(f"x = {code}"))]
    assert any(found) == is_faulty


def test_no_message_has_a_private_word_or_advice_for_another_place():
    modules = {
        path.relative_to(package.parent).as_posix(): path
        for package in PACKAGES
        for path in package.rglob("*.py")
    }
    assert not [
        f"{module}: {text!r} has {fault}"
        for module, path in modules.items()
        if not module.startswith(ONLY_FOR_COMMANDS)
        for text in texts_in(ast.parse(path.read_bytes()))
        if (fault := fault_of(text, module))
    ]


def test_no_reason_has_a_private_word():
    assert not [reason for reason in (*Reason, *Cause) if re.search("Gang|Launcher|Generation", reason)]
