"""The ranks end themselves when `diagnose` has proof of a hang.

It cures nothing. It lets a supervisor restart the job at once, not after the collectives' timeout.
This fix wraps nothing: it switches on a thread beside each recorder, whatever the code's shape.
"""

from __future__ import annotations

from rankstep.engines.vllm.eras import ENGINE_MODULE
from rankstep.patching.fix import Assessment, Fix, Need
from rankstep.patching.settings import read_record_folder
from rankstep.patching.shapes import Source


def _judge(_: Source) -> Assessment:
    if read_record_folder():
        return Assessment(Need.NEEDED, "the ranks keep records")
    return Assessment(Need.UNSUPPORTED, "it reads the ranks' records; set RANKSTEP_DIR")


END_ON_HANG = Fix(
    name="end-on-hang",
    summary="the ranks end themselves when their records prove a hang",
    module=ENGINE_MODULE,
    wraps=(),
    relies_on=(),
    judge=_judge,
    opt_in=True,
    only_reports=True,
)
