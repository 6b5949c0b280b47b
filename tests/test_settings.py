import pytest

from rankstep.errors import UsageError
from rankstep.fixes import FIXES
from rankstep.patching.settings import Mode, Settings, read_settings


@pytest.mark.parametrize(
    ("variables", "mode"),
    [
        ({}, Mode.ON),
        ({"RANKSTEP": ""}, Mode.ON),
        ({"RANKSTEP": " Strict\r"}, Mode.STRICT),
        ({"TLLM_RANKSTEP": "observe"}, Mode.OBSERVE),
        ({"RANKSTEP": "force", "TLLM_RANKSTEP": "off"}, Mode.FORCE),
    ],
)
def test_mode(variables, mode):
    assert read_settings(FIXES, variables) == Settings(mode)


@pytest.mark.parametrize(
    ("value", "skipped"),
    [
        ("no-first-req", {"no-first-req"}),
        (" Announce, NO-FIRST-REQ,", {"announce", "no-first-req"}),
        ("pause-rpc", {"announce", "no-first-req"}),
    ],
)
def test_skip_takes_fixes_and_hazards(value, skipped):
    assert read_settings(FIXES, {"RANKSTEP_SKIP": value}).skip == skipped


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANKSTEP": "strcit"}, "RANKSTEP='strcit' is not a mode"),
        ({"TLLM_RANKSTEP": "1"}, "TLLM_RANKSTEP='1' is not a mode"),
        ({"RANKSTEP_SKIP": "anounce"}, "names 'anounce'; use any of announce"),
        ({"RANKSTEP_SKIP": "announce"}, "leaves out announce, which no-first-req needs"),
    ],
)
def test_bad_value_is_named(variables, message):
    with pytest.raises(UsageError, match=message):
        read_settings(FIXES, variables)


def test_off_works_beside_a_bad_skip():
    assert read_settings(FIXES, {"RANKSTEP": "off", "RANKSTEP_SKIP": "?"}).mode is Mode.OFF
