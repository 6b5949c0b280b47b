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
        (" Hold, TICKETS,", {"hold", "tickets"}),
        ("rpc-order", {"tickets", "hold"}),
        ("pause-rpc", {"announce", "no-first-req", "take-turns", "tickets", "hold"}),
    ],
)
def test_skip_takes_fixes_and_hazards(value, skipped):
    assert read_settings(FIXES, {"RANKSTEP_SKIP": value}).skip == skipped


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANKSTEP": "strcit"}, "RANKSTEP='strcit' is not a mode"),
        ({"TLLM_RANKSTEP": "1"}, "TLLM_RANKSTEP='1' is not a mode"),
        ({"RANKSTEP_SKIP": "anounce"}, "names 'anounce'; use any of agree"),
        ({"RANKSTEP_SKIP": "announce"}, "leaves out announce, which no-first-req needs"),
        ({"RANKSTEP_SKIP": "take-turns"}, "or skip tickets, hold too"),
        *(
            ({"RANKSTEP_PEER_TIMEOUT": value}, "is not a number of seconds")
            for value in ("4m", "0", "-1", "nan", "inf")
        ),
    ],
)
def test_bad_value_is_named(variables, message):
    with pytest.raises(UsageError, match=message):
        read_settings(FIXES, variables)


@pytest.mark.parametrize(("value", "seconds"), [("", 240), (" 1.5\r", 1.5)])
def test_peer_timeout(value, seconds):
    assert read_settings(FIXES, {"RANKSTEP_PEER_TIMEOUT": value}).peer_timeout == seconds


def test_off_works_beside_a_bad_skip():
    assert read_settings(FIXES, {"RANKSTEP": "off", "RANKSTEP_SKIP": "?"}).mode is Mode.OFF
