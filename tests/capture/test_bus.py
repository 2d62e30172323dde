from accuracy_kit import Listener
from accuracy_kit.capture import graphs
from accuracy_kit.capture.bus import Bus


class Plain(Listener):
    def after_write(self, step):
        self.recording.append((type(self), step))


class Capturing(Plain):
    hears_captures = True


def test_an_event_reaches_those_that_override_it_and_can_take_it():
    heard, called = [], set()
    bus = Bus(Listener, lambda method, kind: called.add(kind) or method)
    for listener in (Listener(heard), Plain(heard), capturing := Capturing(heard)):
        bus.add(listener)
    bus.tell("after_write", 1)
    graphs.set_capturing(object())
    try:
        bus.tell("after_write", 2)
    finally:
        graphs.set_capturing(None)
    bus.remove(capturing)
    bus.tell("after_write", 3)
    assert heard == [(Plain, 1), (Capturing, 1), (Capturing, 2), (Plain, 3)]
    assert called == {Plain, Capturing}
