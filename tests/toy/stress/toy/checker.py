from rankstep.stress.verdict import Result, Verdict


class Checker:
    def __init__(self):
        self.begin, self.ending, self.cycles = {}, {}, 0

    def feed(self, event):
        setattr(self, "begin" if event["kind"] == "begin" else "ending", event)

    def result(self):
        verdict = Verdict.HOLDS if self.ending["said"] == "cured" else Verdict.HANG
        return Result(self.begin["scenario"], self.begin["arm"], verdict, [], 1, {}, {}, 0, 0, [])


def new_checker(begin):
    return Checker()
