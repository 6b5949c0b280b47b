"""What an outline sees of a function, and what it passes over."""

import textwrap

import pytest

from rankstep.patching.reliance import ALL, Count, Order, Presence
from rankstep.patching.shapes import Source

CODE = """
class Base:
    def close(self):
        self.open = False

class Engine(Base):
    def turn(self, limit):
        busy = self.step()
        if not busy and not self.open:
            return True
        self.vote(busy)
        self.close()
"""
TURN = Order("a.py:Engine.turn", "", "step() vote() open open= return", ALL)


def outline(tmp_path, reliance, old="", new=""):
    assert old in CODE
    (tmp_path / "a.py").write_text(CODE.replace(old, new) if old else CODE)
    return reliance.outline(Source(tmp_path))


def test_outline_sees_through_locals_and_inherited_helpers(tmp_path):
    assert "\n".join(outline(tmp_path, TURN)) == textwrap.dedent("""\
        def(limit)
        self.step()
        if (not step() and not open):
          return True
        self.vote(step())
        open = False""")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("busy", "has_run"),
        ("        self.close()", "        self.open = False"),
        ("        self.close()", "        super().close()"),
        ("        self.vote(busy)", "        with self.lock:\n            self.vote(busy)"),
        ("        self.vote(busy)", "        self.vote(busy, limit)\n        self.turns += 1"),
        ("        self.close()", "        self.close()\n        if self.open:\n            log()"),
        ("        self.close()", "        self.close()\n        self.turn(1)"),
    ],
)
def test_edit_that_changes_nothing_relied_on(tmp_path, old, new):
    assert outline(tmp_path, TURN, old, new) == outline(tmp_path, TURN)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.open", "self.is_open"),
        ("not self.open", "self.open"),
        (" and ", " or "),
        ("return True", "return False"),
        ("open = False", "open = True"),
        ("limit)", "limit, more=0)"),
        ("def turn", "async def turn"),
        ("def turn", "def spin"),
        ("self.vote(busy)", "self.vote(True)"),
        ("self.vote(busy)", "if limit: self.vote(busy)"),
        ("self.vote(busy)", "for _ in limit: self.vote(busy)"),
        ("self.vote(busy)", "self.peer.vote(busy)"),
        ("self.vote(busy)", "if limit: return\n        self.vote(busy)"),
        ("self.vote(busy)", "if limit: busy = 1\n        self.vote(busy)"),
        ("self.vote(busy)\n        self.close()", "self.close()\n        self.vote(busy)"),
        ("self.close()", "self.close()\n    def close(self): pass"),
    ],
)
def test_edit_that_changes_it(tmp_path, old, new):
    assert outline(tmp_path, TURN, old, new) != outline(tmp_path, TURN)


def test_a_count_sees_a_new_place_and_a_presence_does_not(tmp_path):
    count, presence = (
        Count("a.py:Engine", "", "open=", "^_odd"),
        Presence("a.py:Engine", "", "open="),
    )
    more = "class Engine(Base):", "class Engine(Base):\n    async def {}(self): self.open = 1"
    assert outline(tmp_path, count) == ["open= 1"]
    assert outline(tmp_path, count, more[0], more[1].format("other")) == ["open= 2"]
    assert outline(tmp_path, count, more[0], more[1].format("_odd_one")) == ["open= 1"]
    assert outline(tmp_path, presence, more[0], more[1].format("other")) == ["open="]
    assert outline(tmp_path, presence, "self.open =", "self.is_open =") == []
