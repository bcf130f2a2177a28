"""Reading the file that GUARDTRAIN names."""

import inspect
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import guardtrain
from guardtrain.autoload.added import added_callback
from guardtrain.autoload.config_file import OPTIONS, read_config

PLAIN = """\
# for the café's cluster
compile: {backend: aot_eager, dynamic: true}
fallback: [eager]
max_growth: 536870912
host_limit: 90%
device_limit: null
on_limit: warn
ignore: ["model.replay*"]
dirpath: "010"
"""
EXPECTED = {
    "compile": {"backend": "aot_eager", "dynamic": True},
    "fallback": ["eager"],
    "max_growth": 2**29,
    "host_limit": "90%",
    "on_limit": "warn",
    "ignore": ["model.replay*"],
    "dirpath": "010",
}
TYPED = """\
---
Compile:
    backend: AOT_Eager
    dynamic: "TRUE"
fallback: Eager
max-growth: "536870912"
host_limit :\u00a0'90 %'
device_limit: None
on_limit: WARN
ignore: model.replay*
dirpath: 010
---
"""
AS_CLI = {
    "trainer": {"callbacks": [{"class_path": "guardtrain.MemoryGuard", "init_args": {**EXPECTED, "on_event": None}}]}
}
WITH_FOREIGN_SECTIONS = f"""\
shared: &shared {yaml.safe_dump(EXPECTED, default_flow_style=True, width=1000).strip()}
model: !!python/object/apply:os.mkdir [made]
data: {{size: !!python/tuple [2, 2], root: !ENV HOME, day: 2024-02-30, null: =}}
trainer:
  callbacks:
    - !mine {{a: b}}
    - class_path: guardtrain.MemoryGuard
      init_args: {{<<: *shared, on_limit: warn}}
"""
MERGED_LAUGHS = "a0: &a0 {x: x}\n" + "".join(f"a{at + 1}: &a{at + 1} {{<<: [*a{at}, *a{at}]}}\n" for at in range(60))
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{at + 1}: &a{at + 1} [*a{at}, *a{at}]\n" for at in range(60))


def options_from(content):
    Path("guard.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return added_callback("guard.yaml")._options


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        PLAIN.replace(": ", ":\t").replace("\n", "\t\n"),
        PLAIN.replace("\n", "\r"),
        TYPED,
        "<<: &base {on_limit: stop, host_limit: 90%}\n" + PLAIN.replace("host_limit: 90%\n", ""),
        yaml.safe_dump(AS_CLI),
        yaml.safe_dump(AS_CLI["trainer"]["callbacks"][0]),
        WITH_FOREIGN_SECTIONS,
    ],
    ids=["plain", "BOM", "UTF-16", "tabs", "CR", "as typed", "merged", "LightningCLI", "one callback", "tags"],
)
def test_a_file_as_people_save_it_gives_the_same_guard(content):
    assert options_from(content) == guardtrain.MemoryGuard(**EXPECTED)._options
    assert not Path("made").exists()


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "compile: OFF\nignore:\nmax_growth: ''\non_limit: ~\n"])
def test_what_is_left_out_keeps_its_default(content):
    assert options_from(content) == guardtrain.MemoryGuard()._options


@pytest.mark.parametrize(("text", "flag"), [("No", False), ("'false'", False), ("0", False), ("ON", True), ("", True)])
def test_spill_takes_the_words_for_true_and_false(text, flag):
    assert options_from(f"spill: {text}").spill is flag


@pytest.mark.parametrize("folder", ["/scratch/a b", "010", "./off"])
def test_any_other_spill_is_a_folder_that_resolves_as_dirpath_does(folder):
    options = options_from(f"spill: {folder}\ndirpath: {folder}")
    assert options.spill == options.dirpath == str(Path(folder).absolute())


def test_a_pattern_in_brackets_needs_no_quotes():
    assert options_from("ignore: [model.cache?, a?b*]").ignore == ("model.cache?", "a?b*")


def test_a_file_takes_every_option_that_is_not_code():
    for name, options in OPTIONS.items():
        assert set(options) == set(inspect.signature(getattr(guardtrain, name)).parameters) - {"on_event"}


REFUSED = {
    "max_grwoth: 1GiB": "'max_grwoth' is not an option of MemoryGuard. Did you mean 'max_growth'?",
    "max_growth: 512": "max_growth='512' is under 1 MiB",
    "max_growth: 1,5 GiB": "max_growth='1,5 GiB' is not a size",
    "max_growth: {a: b}": "max_growth has the mapping",
    "on_limit: halt": "on_limit='halt' is not a choice",
    "compile: max_autotune": "Did you mean 'max-autotune'?",
    "on_event: os.system": "on_event is code",
    "on_limit: stop\non_limit: warn": "line 2 gives 'on_limit' a second time",
    "on_limit: stop\nOn-Limit: warn": "'On-Limit' is given twice",
    "on_limit: stop\n---\non_limit: warn": "starts a second document",
    "ignore:\n\t- a": "line 2 is not valid YAML",
    "compile:\n\tbackend: eager": "indent with spaces and not tabs",
    "ignore: [a\non_limit: stop": "line 1 to 2 is not valid YAML",
    "ignore: *cache": "quote a value that has any of *",
    "max_growth=1GiB": "the file has 'max_growth=1GiB', and not options",
    "dirpath: !!python/object/apply:os.mkdir [made]": "nothing in a config is executed",
    "compile: {backend: !ENV BACKEND}": "line 1 has the tag '!ENV'",
    "class_path: MemoryGuard\ninit_args: !include guard.yaml": "line 2 has the tag '!include'",
    "class_path: MemoryGuard\ninit_args: {dirpath: a, dirpath: b}": "line 2 gives 'dirpath' a second time",
    "class_path: MemoryGuard\ninit_arg: {dirpath: a}": "'init_arg' is out of place",
    "ignore: &a [*a]": "nested more than 20 deep",
    "[a]: b": "a key that is not a name",
    "trainer: {callbacks: [ModelCheckpoint]}": "trainer.callbacks has 0 of guardtrain.MemoryGuard",
    "class_path: guardtrain.MemoryGuard\non_limit: warn": "'on_limit' is out of place",
    "class_path: guardtrain.MemoryMonitor\ninit_args: {compile: true}": "'compile' is not an option of MemoryMonitor",
    "dirpath: café".encode("cp1252"): "line 1 is not UTF-8",
    b"PK\x03\x04\x00\x00": "the file is not text",
    "#" * 2**20 + "\n": "over 1 MiB",
    "[" * 30 + "]" * 30: "nested more than 20 deep",
    "- " * 500_000: "nested more than 20 deep",
    "ignore: [" + "a," * 10_000 + "]": "past 10,000 values",
    LAUGHS: "past 10,000 values",
    MERGED_LAUGHS: "past 10,000 values",
}


@pytest.mark.slow
@pytest.mark.parametrize("content", REFUSED, ids=range(len(REFUSED)))
def test_a_bad_file_is_refused_with_its_name_and_its_fault(content):
    with pytest.raises(ValueError, match=r"^GUARDTRAIN='guard\.yaml': ") as refusal:
        options_from(content)
    assert REFUSED[content] in str(refusal.value)
    assert not Path("made").exists()


@pytest.mark.slow
@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=8).map(str.strip), max_size=4))
def test_what_pyyaml_writes_is_read_back(tmp_path_factory, patterns):
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_bytes(yaml.safe_dump({"ignore": patterns}, encoding="utf-8"))
    assert read_config(str(path)).options == {"ignore": patterns}


PIECES = [*OPTIONS["MemoryGuard"], "trainer", "callbacks", "class_path", "init_args", "MemoryGuard", "backend", "mode"]
VALUES = st.recursive(
    st.sampled_from([None, "", "eager", "1GiB", True, 0, 1.5, "MemoryGuard"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(PIECES), inner, max_size=2),
    max_leaves=4,
)


@given(
    st.binary(max_size=30)
    | st.dictionaries(st.sampled_from(PIECES), VALUES, max_size=2).map(yaml.safe_dump).map(str.encode)
)
def test_any_file_gives_a_guard_or_a_message(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_bytes(content)
    try:
        assert isinstance(added_callback(str(path)), guardtrain.MemoryGuard)
    except ValueError as error:
        assert "any.yaml" in str(error)


@pytest.mark.parametrize("form", ['"{}"', "'{}'", "{}", ">-\n\xa0\xa0{}"])
def test_a_no_break_space_separates_values_and_stays_within_one(form):
    name = "é😀\xa0runs"
    options = options_from(f"# 😀\xa0é\ncompile:\n\xa0\xa0backend:\xa0eager\xa0\ndirpath:\xa0{form.format(name)}\n")
    assert (Path(options.dirpath).name, options.rungs[0].backend) == (name, "eager")


@pytest.mark.parametrize(
    "data",
    [
        "# café\r\non_limit: warn".encode("cp1252"),
        "on_limit: warn".encode("utf-32"),
        "\ufeffon_limit: warn".encode("utf-8-sig"),
        b"max_growth: &same\non_limit: &same warn",
    ],
)
def test_what_the_releases_have_accepted_still_opens(data, tmp_path):
    (tmp_path / "guard.yaml").write_bytes(data)
    assert read_config("guard.yaml").options == {"on_limit": "warn"}
