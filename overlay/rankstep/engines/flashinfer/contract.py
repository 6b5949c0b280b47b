"""Whether a FlashInfer has the steps that the fix leans on, and no collective beside them."""

from __future__ import annotations

import re

from rankstep.engines.flashinfer.hazards import Change
from rankstep.hazards import Era
from rankstep.patching.fix import Assessment, Need
from rankstep.patching.shapes import Source

TUNER_MODULE = "flashinfer.autotuner.autotuner"
TUNER_FILE = "autotuner/autotuner.py"
SET_GROUP = "set_autotune_process_group"
MARKS = {
    Change.MEMORY_AGREED: "_sync_oom_across_tune_group",
    Change.STEPS_AGREED: "_tuning_group_agreement",
}

_FIRST_PARAMETERS = {
    SET_GROUP: "group",
    "_tactic_to_json_hashable": "tactic",
    "AutoTuner.choose_one": "self custom_op runners tuning_config inputs",
    "AutoTuner.search_cache": "self custom_op runners input_shapes tuning_config inputs",
    "AutoTuner._get_cache_key": "cls custom_op runner input_shapes tuning_config extras",
    "AutoTuner._profile_single_kernel": "self runner inputs tactic",
}
_STEPS_IN_ORDER = (
    "with self._lock:",
    "self.stats.tuned_op_total_configs[custom_op] = len(profiles)",
    " in enumerate(profiles):",
    "self.search_cache(custom_op, runners, p.get_opt_shapes(),",
    "self._blocklist.filter(custom_op, r, ",
    "self._profile_single_kernel(r, ",
    "self.search_cache(custom_op, runners, input_shapes,",
)
_AGREES_FIRST = "if self.is_tuning_mode and _tune_process_group is not None:\n    _check_tuning_"
_KNOWN_TO_COMMUNICATE = {"AutoTuner._profile_single_kernel", "_sync_cupti_status", *MARKS.values()}
_COLLECTIVE = re.compile(r"\bdist(ributed)?\.(all_|barrier|broadcast|gather|reduce|send|recv)\w*\(")


def judge_tuner(source: Source) -> Assessment:
    # As text, because the file is long and every process of a GPU job imports it.
    text = "".join(path.read_text("utf-8", "replace") for path in source.folder.glob(TUNER_FILE))
    if SET_GROUP not in text and not _is_exported(source):
        return Assessment(Need.NOT_APPLICABLE, "each rank of this autotuner tunes alone")
    odd = [
        f"{function} is missing or has other parameters"
        for function, first in _FIRST_PARAMETERS.items()
        if (source.parameters_of(f"{TUNER_FILE}:{function}") or [])[: len(first.split())]
        != first.split()
    ]
    if "_tune_process_group = group" not in source.code_of(f"{TUNER_FILE}:{SET_GROUP}"):
        odd.append("the group is kept elsewhere")
    code = source.code_of(f"{TUNER_FILE}:AutoTuner.choose_one")
    has_steps = re.search(".*?".join(map(re.escape, _STEPS_IN_ORDER)), code, re.DOTALL)
    if not has_steps or has(source, Change.STEPS_AGREED) != code.startswith(_AGREES_FIRST):
        odd.append("AutoTuner.choose_one takes other steps")
    known = filter(None, (source.function(f"{TUNER_FILE}:{f}") for f in _KNOWN_TO_COMMUNICATE))
    spans = [range(function.lineno, (function.end_lineno or 0) + 1) for function in known]
    lines = (text.count("\n", 0, found.start()) + 1 for found in _COLLECTIVE.finditer(text))
    odd += [f"line {n} communicates" for n in lines if not any(n in span for span in spans)]
    if odd:
        return Assessment(Need.UNKNOWN, f"unknown code: {'; '.join(odd[:3])}")
    return Assessment(Need.NEEDED, "its autotuner has the known steps")


def has(source: Source, change: Change) -> bool:
    return source.defines(f"{TUNER_FILE}:{MARKS[change]}")


def outside(era: Era, source: Source) -> Assessment | None:
    """Why this FlashInfer lies outside `era`, or None if it lies within."""
    if isinstance(era.until, Change) and has(source, era.until):
        return Assessment(Need.FIXED_UPSTREAM, f"by {era.until.value}")
    return None


def _is_exported(source: Source) -> bool:
    """An autotuner that has moved must not be taken for one that tunes alone."""
    files = (*source.folder.glob("autotuner.py"), *source.folder.glob("autotuner/*.py"))
    return any(SET_GROUP.encode() in path.read_bytes() for path in files)
