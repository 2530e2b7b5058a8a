"""The reader and the writer, beside the real kubectl. It needs no cluster for this."""

import json
import os
import subprocess
from itertools import product

import pytest
import yaml

from kubetron.recipe import yaml_io
from tests.support.recipes import ROOT

HEAD = "apiVersion: example.com/v1\nkind: Sample\nmetadata: {name: a}\n"
OBJECT = '{"apiVersion": "example.com/v1", "kind": "Sample", "metadata": {"name": "a"}, "spec": %s}'
WORDS = """1e-4 1E3 1_000_000 25921e05 0o17 0X1f -0b11 0B1 0_x1 017 0777777777777777777777777 1_0e1_0 1e999
1e21 9223372036854775807 9223372036854775808 18446744073709551616 0x1p3 .5_0 ._5 1:30 1.2.3 = << ~ null NULL
nULL y N yes No oN ON off True tRUE 2026-01-01 2026-01-01T10:00:00Z 1,000 NaN inf 10Gi ٣"""
SCALARS = WORDS.split() + [
    "".join(letters) for length in (2, 3, 4) for letters in product("018_.e-x", repeat=length)
]


def kubectl(data):
    """The spec of each document, or None if it refuses them."""
    command = [ROOT / ".tools/bin/kubectl", "label", "--local", "-f-", "a=b", "-o=json"]
    done = subprocess.run(command, input=data, capture_output=True, env={"KUBECONFIG": os.devnull})
    if done.returncode:
        return None
    return [item["spec"] for item in json.loads(b"[%s]" % done.stdout.replace(b"\n}\n{", b"\n},{"))]


def ours(data):
    return [document["spec"] for document in yaml_io.load_all(data)]


def typed(values):
    """To Python, 1 is True. kubectl prints a float as briefly as it can."""
    return [(type(v) is bool, float(v) if type(v) is int and abs(v) >= 2**63 else v) for v in values]


def test_thousands_of_scalars_mean_what_they_mean_to_kubectl():
    data = (HEAD + "spec:\n" + "".join(f"- {text}\n" for text in SCALARS if text != "---")).encode()
    assert typed(ours(data)[0]) == typed(kubectl(data)[0])


def test_text_is_still_the_same_text_when_kubectl_reads_what_was_written():
    texts = [
        *SCALARS,
        "",
        " a",
        ".inf",
        "a\n---\nb\n",
        " a\n\n",
        "a\r\nb",
        "\x85\u2028",
        "\ufeff😀",
        "a: b #c",
    ]
    spec = dict(zip(texts, texts, strict=True)) | {"<<": 1e-05}
    data = (HEAD + yaml_io.dump_all([{"spec": spec}])).encode()
    assert kubectl(data) == ours(data) == [spec]


ALIKE = {
    "keys": "spec: {yes: 1, n: 2, 1e3: 3, 0x10: 4, 1.50: 5, 2026-01-01: 6, '<<': 7, a:1}",
    "merges": "spec: {a: &a {x: 1, z: 1}, b: {<<: *a, x: 2}, c: {<<: [{x: 5}, *a]}, d: {w: 0, <<: *a}}",
    "an anchor used again": "spec: {a: &x 1, b: &x [2], c: *x}",
    "tags": "spec: [!!str 1, !!int '3', !!float 3, !x 3, ! 3, !!timestamp 2026-01-01, !!set {a}, !!bool y]",
    "tabs": "spec:\n  a:\t1\n  b: 2\t# c\n  c: x\ty\n  d: [1,\t2]",
    "blocks": "spec:\n  a: |\n    1e3\n    no\n  b: >-\n    1\n    2\n  c:\n  d: ''\n",
    "documents": f"spec: 1\n--- # two\n{HEAD}spec: 2\n...\n---\n# none\n---\n",
    "joined files": f"spec: 1\n---\n\ufeff{HEAD}spec: 2\n",
}
FILES = {name: (HEAD + text).encode() for name, text in ALIKE.items()} | {
    "json": (OBJECT % '[1.0, 1e2,\t"1e2", "\\ud83d\\ude00\\/", {"y": null}]').encode(),
    "a stream of json": (OBJECT % 1 + OBJECT % 2).encode(),
    "json with a comment": (OBJECT % "1e-4 # small\n").encode(),
    "json in utf-16": (OBJECT % '"é"').encode("utf-16"),
    "bom": f"{HEAD}spec: é".encode("utf-8-sig"),
    "utf-16": f"{HEAD}spec: é".encode("utf-16"),
    "utf-16 be": f"\ufeff{HEAD}spec: é".encode("utf-16-be"),
    "crlf": (HEAD + ALIKE["blocks"]).replace("\n", "\r\n").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_means_what_it_means_to_kubectl(name):
    assert ours(FILES[name]) == kubectl(FILES[name])


@pytest.mark.parametrize(
    ("text", "words", "does_kubectl_refuse"),
    [
        ("spec: .inf", ".inf is not a finite number", True),
        ("spec: {~: 1}", "a key is not text", True),
        ("spec: {a: {{ steps }}}", "render the file first", True),
        ("spec: !!int x", "'x' is no !!int", True),
        ("spec: {<<: 1}", "can only merge maps", True),
        ("spec: &a [*a]", "refers to itself", True),
        (f"spec: &a 1\n---\n{HEAD}spec: *a", "refers to no anchor", True),
        ("spec:\n\ta: 1", "indent with spaces", True),
        ("spec: \0", "save it as YAML in UTF-8", True),
        # kubectl drops one of the two values without a word.
        ("spec: {a: 1, 'a': 2}", "a is given twice", False),
        ("spec: {x: 2, <<: {x: 1}}", "put << first", False),
    ],
)
def test_a_file_that_is_wrong_or_ambiguous_is_refused_with_a_fix(text, words, does_kubectl_refuse):
    with pytest.raises(yaml.YAMLError) as raised:
        yaml_io.load_all(HEAD + text)
    assert words in yaml_io.explain(raised.value)
    assert (kubectl((HEAD + text).encode()) is None) == does_kubectl_refuse
