"""Taking what has changed in one graph of objects to a second one that was built alike, through a real state file."""

import pytest

from guardtrain.resume import snapshot
from guardtrain.resume.refusals import JobRefused
from guardtrain.resume.snapshot import Facts, Snapshot
from guardtrain.resume.state.baseline import Baseline
from guardtrain.resume.state.leaks import Leaks
from guardtrain.resume.state.nodes import Nodes, Rules
from guardtrain.resume.state.pickling import Sources
from guardtrain.resume.state.variables import Variables
from guardtrain.resume.state.walk import Walk, readable, step_of

PATH = "state.rank0"


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def refuse(reason):
    raise JobRefused(reason)


def refused(words):
    return pytest.raises(JobRefused, match=words)


class Program:
    """One process's view of the graph, from the moment at which it is made."""

    def __init__(self, root):
        self.root = root
        self._nodes = Nodes(Rules())
        self._variables = Variables()
        self._start = self._walk()
        self._baseline = Baseline(self._start, self._nodes)
        self._leaks = Leaks(self._nodes)

    def _walk(self):
        return Walk({"root": self.root}, self._nodes, self._variables)

    def look(self, batches):
        self._leaks.note(self._walk(), batches)

    def save(self, room=None, batches=100):
        self._start = None
        self.look(batches)
        walk = self._walk()
        changes = self._baseline.changes(walk)
        leaks = self._leaks.choose(walk, batches, {"cpu": room} if room else {})
        sources = Sources(walk, self._baseline.paths_in(walk), {}, leaks)
        facts = Facts(changes.unchanged, {}, {}, None, None)
        snapshot.write(PATH, 1, facts, Snapshot(changes.changed, [], [], {}), self._nodes, sources)

    def differences(self):
        with snapshot.reading(PATH) as reader:
            found = self._baseline.differences(self._start, reader.facts.start)
            return [readable(difference.visit.path + step_of(difference.label)) for difference in found]

    def restore(self):
        assert self.differences() == []
        by_path = {visit.path: visit.node for visit in self._start}
        with snapshot.reading(PATH) as reader:
            for node, fields in reader.load(self._nodes, by_path, None, refuse).changes:
                self._nodes.write(node, fields)
        return self.root


def carried_over(build, change, **options):
    """Return a graph that was changed, and one that was given those changes."""
    first = Program(build())
    change(first.root)
    first.save(**options)
    return first.root, Program(build()).restore()
