"""The journal's stored state, and going back by it."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.resume.attempt import entries, pairing
from guardtrain.resume.attempt.callers import Author
from guardtrain.resume.attempt.entries import Act, FileChange, Mark, Moment, Note, Topic
from guardtrain.resume.attempt.journal import FileJournal
from guardtrain.resume.attempt.recorder import FileRecorder
from guardtrain.resume.attempt.script_files import ScriptFiles
from guardtrain.resume.attempt.setting import Setting
from guardtrain.supervisor.stored_start import StoredStart, read_start

NAMES = st.sampled_from("abc")
ACTS = st.lists(
    st.tuples(st.sampled_from(["append", "rewrite", "remove", "move"]), NAMES, NAMES, st.binary(max_size=4))
)
TEXT = st.text() | st.just("\udcff\n")
ENTRIES = st.one_of(
    st.builds(FileChange, TEXT, st.sampled_from(Act), st.sampled_from(Author), st.none() | st.integers(0), line=TEXT),
    st.builds(Mark, st.sampled_from(Moment), TEXT, sizes=st.dictionaries(TEXT, st.integers(0))),
    st.builds(Note, st.sampled_from(Topic), TEXT, TEXT),
)


class Process:
    """Does to the files in one folder what a script would, and tells a recorder as the audit hook would."""

    def __init__(self, root, folder, name="rank"):
        self.journal = FileJournal(root)
        self.folder = Path(folder)
        setting = Setting(os.path.join(root, "0"), "seed", pairs_names=False)
        os.makedirs(setting.folder, exist_ok=True)
        self.recorder = FileRecorder(self.journal, setting, name)
        self.files = ScriptFiles(self.journal, self.recorder, setting, name)

    def do(self, acts):
        for act, name, other, content in acts:
            path = self.folder / name
            if act in ("append", "rewrite"):
                self.recorder.record(str(path), Act(act))
                with path.open("ab" if act == "append" else "wb") as file:
                    file.write(content)
            elif path.exists() and act == "remove":
                self.recorder.record(str(path), Act.REMOVE)
                path.unlink()
            elif path.exists() and name != other:
                self.recorder.record_move(str(path), str(self.folder / other))
                path.replace(self.folder / other)

    def contents(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}


def new_job():
    top = os.path.realpath(tempfile.mkdtemp(dir="."))
    root, folder = os.path.join(top, "run"), os.path.join(top, "work")
    os.mkdir(folder)
    FileJournal(root).open_at(os.path.join(root, "store"))
    return root, folder


@pytest.mark.slow
@given(prelude=ACTS, attempts=st.lists(st.tuples(ACTS, ACTS), min_size=1, max_size=3))
def test_whatever_follows_a_save_is_undone(prelude, attempts):
    root, folder = new_job()
    state = expected = None
    for before_save, after_save in [*attempts, ([], [])]:
        process = Process(root, folder)
        process.journal.append(Mark(Moment.START))
        process.do(prelude if state else [("rewrite", name, name, b"first") for name in "abc"] + prelude)
        if state:
            process.files.before_choosing()
            process.files.put_back(state, is_finished_fit=False, wait_for_ranks=lambda: None)
            assert process.contents() == expected
        process.files.begin_training()
        process.do(before_save)
        state, expected = process.files.state(is_guards_save=True, label=None), process.contents()
        process.do(after_save)
    shutil.rmtree(os.path.dirname(root))


def test_what_a_rank_writes_before_its_own_mark_belongs_to_the_save():
    root, folder = new_job()
    ranks = [Process(root, folder, name) for name in "01"]
    states = []
    for rank in ranks:
        rank.do([("append", "log", "", b"saved ")])
        states.append(rank.files.state(is_guards_save=True, label=None))
    ranks[0].do([("append", "log", "", b"redone")])
    ranks[0].journal.append(Mark(Moment.START))

    def put_back_on_rank_one():
        ranks[1].files.put_back(states[1], is_finished_fit=False, wait_for_ranks=lambda: None)

    ranks[0].files.put_back(states[0], is_finished_fit=False, wait_for_ranks=put_back_on_rank_one)
    assert ranks[0].contents() == {"log": b"saved saved "}


def test_a_file_that_is_copied_over_after_a_failed_rename_still_goes_back():
    process = Process(*new_job())
    process.do([("rewrite", "last", "", b"saved")])
    state = process.files.state(is_guards_save=True, label=None)
    process.recorder.record(str(process.folder / "last"), Act.REMOVE)
    process.do([("rewrite", "last", "", b"later")])
    process.files.put_back(state, is_finished_fit=False, wait_for_ranks=lambda: None)
    assert process.contents() == {"last": b"saved"}


@pytest.mark.slow
@given(st.lists(ENTRIES), st.data())
def test_entries_are_read_as_written_wherever_a_kill_cuts_the_last(written, data):
    root, _ = new_job()
    journal = FileJournal(root)
    journal.replace(written)
    line = entries.as_line(Mark(Moment.END))
    with open(os.path.join(journal.folder, "entries"), "ab") as file:
        file.write(line[: data.draw(st.integers(0, len(line) - 1))])
    later = FileJournal(root)
    assert later.entries() == written
    later.summary()
    later.open_at(os.path.realpath(journal.folder))
    later.append(Mark(Moment.START))
    assert later.entries() == [*written, Mark(Moment.START)]


def test_entries_are_stored_under_the_documented_words():
    written = [FileChange("/log", Act.APPEND), Mark(Moment.SAVE), Note(Topic.REQUEST)]
    stored = [json.loads(entries.as_line(entry)) for entry in written]
    assert [fields["entry"] for fields in stored] == ["change", "mark", "note"]


@pytest.mark.parametrize("line", [b"", b"[]", b"1", b'{"entry": "mark"}', b'{"entry": "note", "topic": "other"}'])
def test_a_line_that_is_no_entry_is_a_value_error(line):
    with pytest.raises(ValueError):
        entries.from_line(line)


@pytest.mark.parametrize("damage", [("1,", "2,"), ('"seed"', '"other"'), ('"abc"', "5"), ("{", "[")])
def test_a_damaged_start_is_not_used(damage):
    start = StoredStart("job", "abc", "command", "/home", ("/fits",))
    start.write(os.getcwd())
    assert read_start(".") == start
    Path("job.json").write_text(Path("job.json").read_text().replace(*damage))
    assert read_start(".") is None


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        ("/runs/12-31", {"site": "edited"}, "/runs/9-5"),
        ("/runs/eager-fox", {}, "/runs/9-5"),
        ("/runs/eager-fox", {"site": "edited"}, None),
        ("/runs/12-31", {"fits": 1}, None),
        ("/other/12-31", {}, None),
    ],
)
def test_a_new_folder_is_known_by_its_shape_or_its_call_site(path, fields, expected):
    def folder(path, site="time", fits=0):
        return FileChange(path, Act.MAKE_FOLDER, fits=fits, site=site)

    earlier = [folder("/runs/data", site="data"), folder("/runs/9-5"), folder("/runs/9-6")]
    assert pairing.counterpart(folder(path, **fields), earlier, exists=lambda path: True) == expected
