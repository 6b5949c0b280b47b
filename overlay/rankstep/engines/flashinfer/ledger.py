"""What this process did about each of this engine's fixes."""

from rankstep.patching.ledger import Ledger

LEDGER = Ledger()
