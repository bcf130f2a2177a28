"""An audit event that is not handled runs no Python code, and keeps nothing alive."""

import sys
import weakref

from guardtrain.resume.attempt.hooks import audit_hooks_for


def test_only_a_handled_event_reaches_python():
    handled, calls = [], []
    assign, discard = audit_hooks_for({"os.remove": handled.append})
    argument = set()
    reference = weakref.ref(argument)
    earlier = sys.getprofile()
    sys.setprofile(lambda frame, event, _: calls.append(event))
    assign("sys.setprofile", (argument,))
    discard("sys.setprofile", (argument,))
    sys.setprofile(earlier)
    del argument
    assign("os.remove", ("path", -1))
    discard("os.remove", ("path", -1))
    assert "call" not in calls and reference() is None and handled == [("path", -1)]
