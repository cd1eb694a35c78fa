"""The manual: every code block runs, unless the line before it says that it needs a GPU."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import ROOT
from tests.support.models import f32, i64, model, noise

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"([^\n]*)\n\n```(\w*)\n(.*?)```", re.DOTALL)
MOST_WORDS = 21_000

# Piper and SmolLM2 need downloads, so small models with their inputs stand in for them.
PIPER = """(int64[1, T] input, int64[1] input_lengths, float[3] scales) => (output) {
    f = Cast<to=1>(input)  column = Transpose(f)  wide = MatMul(column, row)  a = MatMul(wide, square)
    b = MatMul(a, square)  peaks = ReduceMax<axes=[1]>(b)  output = NonZero(peaks) }"""
DECODER = """(int64[batch_size, sequence_length] input_ids, int64[batch_size, total_sequence_length] attention_mask,
    float[batch_size, 3, past_sequence_length, 64] "past_key_values.0.key") => (logits, "present.0.key") {
    f = Cast<to=1>(input_ids)  column = Unsqueeze(f, axes)  key = Mul(column, heads)
    "present.0.key" = Concat<axis=2>("past_key_values.0.key", key)
    mask = Cast<to=1>(attention_mask)  visible = Unsqueeze(mask, axes)  masked = Mul("present.0.key", visible)
    logits = ReduceSum<keepdims=0>(masked, one) }"""


def blocks_of(page):
    text = page.read_text("utf-8")
    blocks = BLOCK.findall(text)
    assert 2 * len(blocks) == text.count("```")
    return [(kind, code) for before, kind, code in blocks if "needs a GPU" not in before]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "corpus").mkdir()
    onnx.save(
        model(PIPER, row=noise(1, 1024), square=noise(1024, 1024)), folder / "corpus/piper.onnx"
    )
    feed = {"input": np.ones((1, 63), np.int64), "input_lengths": [63], "scales": f32([0, 1, 0])}
    np.savez(folder / "corpus/piper.npz", **feed)
    heads = np.ones((3, 1, 64), np.float32)
    onnx.save(model(DECODER, axes=i64([1, 3]), one=i64([1]), heads=heads), folder / "llm.onnx")
    np.savez(folder / "prompt.npz", input_ids=[[5, 6, 7]], attention_mask=[[1, 1, 1]])
    return folder


def run_line(cli, line):
    command, _, target = line.partition(" > ")
    program, *arguments = shlex.split(command, comments=True)
    if line.startswith("partitioner exec"):  # it replaces its process
        subprocess.run(
            [
                sys.executable,
                "-m",
                "partitioner",
                *(sys.executable if word == "python" else word for word in arguments),
            ],
            check=True,
        )
    elif program == "partitioner":
        result = cli(*arguments, *["--seconds=0.05"] * (arguments[0] == "bench"))
        assert result.status == 0, (line, result.err)
        if "--max-cpu-nodes" in arguments:
            assert cli(*arguments, "--exclude-op=Transpose").status == 1
        if target:
            Path(target).write_text(result.out, "utf-8")
    elif program == "make":  # in the tests' own environment, which must not be installed again
        installed = [f"--old-file={sys.prefix}/{name}" for name in ("installed", "installed-dev")]
        subprocess.run(["make", f"VENV={sys.prefix}", *installed, *arguments], cwd=ROOT, check=True)
    elif program == "python":
        subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True)
    else:
        subprocess.run(["sh", "-c", line.replace(".venv", sys.prefix)], check=True)


@pytest.mark.filterwarnings("ignore::partitioner.errors.PartitionerWarning")
def test_every_code_block_runs(cli, folder, monkeypatch):
    monkeypatch.chdir(folder)
    for page in PAGES:  # the README comes first, and writes the demo's files
        for kind, code in blocks_of(page):
            assert kind in ("sh", "python", "text"), page.name
            if kind == "python":
                exec(code, {})
            for line in code.splitlines() if kind == "sh" else ():
                run_line(cli, line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_starts_with_a_command_and_hides_none_in_an_indented_block(page):
    text = page.read_text("utf-8")
    assert page.name == "README.md" or re.search(r"\A(<!--.*\n)?# .*\n\n```(sh|python)\n", text)
    assert not re.search(r"\n\n {4}", re.sub(r"```.*?```", "", text, flags=re.DOTALL))


def test_the_manual_stays_short():
    assert sum(len(page.read_text("utf-8").split()) for page in PAGES) <= MOST_WORDS


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in anchors, (page.name, anchor)
