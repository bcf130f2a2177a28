"""An audit event that is not handled runs no Python code, and keeps nothing alive."""

import sys
import weakref

from guardtrain.resume.attempt.hooks import audit_hooks_for


def test_only_a_handled_event_reaches_python():
    handled, calls = [], []
    assign, discard = audit_hooks_for({"os.remove": handled.append})
    arguments = [set()]  # in Python 3.10, a profile function would keep a copy of a variable of its own
    reference = weakref.ref(arguments[0])
    earlier = sys.getprofile()
    sys.setprofile(lambda frame, event, _: calls.append(event))
    assign("sys.setprofile", tuple(arguments))
    discard("sys.setprofile", tuple(arguments))
    sys.setprofile(earlier)
    arguments.clear()
    assign("os.remove", ("path", -1))
    discard("os.remove", ("path", -1))
    assert "call" not in calls and reference() is None and handled == [("path", -1)]
