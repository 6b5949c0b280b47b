import os
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import replace

from rankstep.stress.toy.checker import Checker

from rankstep.stress.arms import arm_variables
from rankstep.stress.harness import Command, Harness
from rankstep.stress.history import FORMAT, Writer
from rankstep.stress.target import Session, Target, Watch

JOB = sys.executable, "-c", "import toy.loop; print(toy.loop.Loop().step(), end='')"


class ToySession(Session):
    def __init__(self, arm):
        self.arm = arm

    @contextmanager
    def begin(self, scenario, history, options):
        with closing(Writer(history)) as writer:
            writer.record("begin", format=FORMAT, target="toy", scenario=scenario, arm=self.arm)
        variables = os.environ | arm_variables(self.arm, None)
        said = subprocess.check_output(JOB, env=variables, text=True)
        yield Watch(scenario, 1, Checker(), lambda alive: {"kind": "end", "said": said})


class ToyTarget(Target):
    tested, evidence, offers, known_to_fail = "Toy", "one process", frozenset(), ("stalls",)

    def __init__(self, arguments, options):
        self.options = replace(options, scenarios=("stalls",))

    def open(self, runner):
        return ToySession(runner.arm)


HARNESS = Harness(
    commands=dict.fromkeys(("stress", "bench"), Command(lambda parser: (), ToyTarget)),
    listing={"scenarios": {"stalls": "it stalls"}, "controls": {}, "topologies": {}},
    columns={},
)
