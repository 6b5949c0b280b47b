from rankstep.engines.toy import engine, hazards

from rankstep.exposure import HOOK, Examination, assess_hazard
from rankstep.patching.plan import make_plan
from rankstep.patching.shapes import Source


def examine(settings):
    plan = make_plan(engine.ENGINE.fixes, Source.installed("toy"), settings)
    return Examination("all", HOOK, plan, [assess_hazard(h, None, plan) for h in hazards.HAZARDS])
