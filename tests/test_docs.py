"""The manual, as a reader would use it: its code runs, its links lead somewhere, and its messages are the real ones."""

import ast
import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
from importlib import import_module
from importlib.metadata import metadata
from pathlib import Path
from typing import NamedTuple, get_args

import pytest
import torch
import yaml

import guardtrain
from guardtrain import cli
from guardtrain.autoload.config_file import read_config
from guardtrain.diagnosis import advice
from guardtrain.events import Kind
from tests.training import ROOT, Model, batches

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *ROOT.glob("benchmarks/**/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
# What a page calls train.py, unless it gives its own.
HEALTHY_SCRIPT = "from tests.training import Model, fit\nfit(Model(), steps=3, logger=True)\n"


class Block(NamedTuple):
    language: str
    text: str
    saved_as: str | None


def blocks_of(page):
    text = page.read_text()
    for fence in FENCE.finditer(text):
        named = re.search(r"[Ss]ave\s+this\s+as\s+`(\S+)`:\s*$", text[: fence.start()])
        yield Block(fence[1], fence[2], named and named[1])


def prose_of(page):
    return FENCE.sub("", page.read_text())


def name_of(page):
    return str(page.relative_to(ROOT))


class Brief(Model):
    validation_step = None

    def forward(self, batch):
        return self.net(batch)


class Reader:
    """Follows a page from top to bottom, in this process and an empty folder.

    Attributes:
        names: Shared by the page's Python blocks. It starts with what the manual calls yours.
    """

    def __init__(self, monkeypatch):
        self._monkeypatch, model = monkeypatch, Brief()
        optimizer = model.configure_optimizers()
        self.names = {"model": model, "optimizer": optimizer, "loader": batches(3), "inputs": torch.ones(2, 16)}
        Path("train.py").write_text(HEALTHY_SCRIPT)
        for folder in ("examples", "configs"):
            Path(folder).symlink_to(ROOT / folder)
        monkeypatch.syspath_prepend(ROOT / "callbacks")

    def follow(self, block):
        if block.saved_as:
            Path(block.saved_as).write_text(block.text)
        elif block.language == "python":
            exec(block.text, self.names)
        elif block.language == "diff":
            self._mend(block.text.splitlines(keepends=True))
        elif block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
            for line in block.text.replace("\\\n", "").splitlines():
                self._type(shlex.split(line, comments=True))
        elif block.language == "yaml":
            self._load(block.text)
        else:
            assert block.language == "text"

    def _mend(self, lines):
        before, after = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        script = Path("train.py").read_text()
        assert script.count(before) == 1
        Path("train.py").write_text(script.replace(before, after))

    def _load(self, text):
        if (loaded := yaml.safe_load(text)).get("kind") == "Job":
            (container,) = loaded["spec"]["template"]["spec"]["containers"]
            self._type(container["command"])
        elif "trainer" not in loaded:  # test_configs.py gives that one to LightningCLI
            Path("loaded.yaml").write_text(text)
            read_config("loaded.yaml")

    def _type(self, words):
        with self._monkeypatch.context() as patch:
            while words and re.fullmatch(r"[A-Z_]+=.*", words[0]):
                patch.setenv(*words.pop(0).split("=", 1))
            match words:
                case ["python", script, *arguments]:
                    patch.setattr(sys, "argv", [script, *arguments])
                    runpy.run_path(os.path.abspath(script), run_name="__main__")
                case ["guardtrain", "report", *arguments]:
                    if not Path(arguments[0]).exists():
                        self._type(["GUARDTRAIN=1", "python", "train.py"])
                    assert cli.main(words[1:]) == 0
                case ["guardtrain", command, *_]:  # each starts a new Python, and tests/cli runs them
                    patch.setattr(import_module(cli._COMMANDS[command]), "run", check_files)
                    assert cli.main(words[1:]) == 0


def check_files(arguments):
    if config := getattr(arguments, "config", None):
        read_config(config)
    for value in vars(arguments).values():
        if isinstance(value, str) and (function := re.fullmatch(r"(.+\.py):(\w+)", value)):
            assert f"def {function[2]}(" in Path(function[1]).read_text()
    return 0


@pytest.fixture
def reader(monkeypatch):
    environment = dict(os.environ)  # LightningCLI leaves its seed there
    yield Reader(monkeypatch)
    os.environ.clear()
    os.environ.update(environment)


def gist(card):
    """Without what depends on the machine: the outlook, and every number but the line's."""
    return re.sub(r"  Outlook:.*\n|(?<![:\d])\d[\d.,]*", "", card).strip()


@pytest.mark.long
@pytest.mark.usefixtures("as_the_first_fit")
def test_the_quick_start_names_its_leak_and_mends_it(reader, caplog, capsys):
    def cards():
        return [gist(each.getMessage()) for each in caplog.records if each.name == "guardtrain"]

    blocks = list(blocks_of(DOCS / "quick-start.md"))
    card, verdict = (each for each in blocks if each.language == "text")
    for block in blocks[: blocks.index(card)]:
        reader.follow(block)
    assert cards() == [gist(card.text)]
    assert card in blocks_of(ROOT / "README.md")
    assert cli.main(["report", "lightning_logs", "--check"]) == 1

    caplog.clear()
    capsys.readouterr()
    for block in blocks[blocks.index(card) :]:
        reader.follow(block)
    assert cards() == []
    assert verdict.text in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [each for each in PAGES if each.name != "quick-start.md" and any(blocks_of(each))], ids=name_of
)
def test_the_code_runs(page, reader):
    for block in blocks_of(page):
        reader.follow(block)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def links_of(page):
    for target, anchor in re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", prose_of(page)):
        yield (page.parent / target).resolve() if target else page, anchor


def test_every_link_and_image_leads_somewhere():
    links = [(page, *link) for page in PAGES for link in links_of(page)]
    broken = [
        f"{name_of(page)}: {target}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(DOCS.rglob("*.md")) <= {target for target, _ in links_of(ROOT / "README.md")}


def test_the_make_targets_and_the_extras_exist():
    text = "".join(page.read_text() for page in PAGES)
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.M)) <= set(targets)
    assert set(re.findall(r'"\.\[(\w+)\]"', text)) <= set(metadata("guardtrain").get_all("Provides-Extra"))


def test_the_files_that_the_architecture_names_exist():
    text = prose_of(DOCS / "how-it-works/architecture.md") + prose_of(ROOT / "CONTRIBUTING.md")
    named = {each for each in re.findall(r"`([\w/*]+(?:\.py|/))`", text) if "NAME" not in each}
    assert [each for each in named if not any(ROOT.glob(each)) and not any((ROOT / "guardtrain").rglob(each))] == []


def texts_in(path):
    """The fixed parts of its strings, less the docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {id(each.value) for each in nodes if isinstance(each, ast.Expr)}
    return (str(each.value) for each in nodes if isinstance(each, ast.Constant) and id(each) not in docstrings)


def first_column(page):
    return {each for cell in re.findall(r"^\| (`.*?) \|", prose_of(page), re.M) for each in cell.split("`")[1::2]}


@pytest.mark.slow
def test_every_message_in_troubleshooting_is_in_the_source():
    source = "\n".join(text for path in (ROOT / "guardtrain").rglob("*.py") for text in texts_in(path))
    fragments = first_column(DOCS / "troubleshooting.md")
    assert fragments and [each for each in fragments if each not in source] == []


def test_the_reference_has_every_name_option_kind_and_cause():
    page = DOCS / "reference/api.md"
    assert [name for name in guardtrain.__all__ if f"`{name}" not in prose_of(page)] == []
    assert {*inspect.signature(guardtrain.MemoryGuard).parameters, *get_args(Kind)} <= first_column(page)
    assert set(advice.CAUSES) <= anchors_of(DOCS / "reference/causes.md")
