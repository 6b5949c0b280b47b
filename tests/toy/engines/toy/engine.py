from rankstep.patching.engine import Engine
from rankstep.patching.fix import Assessment, Fix, Need, Wrap
from rankstep.patching.ledger import Ledger

HURRY = Fix(
    name="hurry",
    summary="it hurries",
    module="toy.loop",
    wraps=(Wrap("Loop", "step", lambda step: lambda self: "cured"),),
    relies_on=(),
    judge=lambda source: Assessment(Need.NEEDED, ""),
)
ENGINE = Engine("Toy", (HURRY,), Ledger(), lambda module: None)
