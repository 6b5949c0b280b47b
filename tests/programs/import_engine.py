"""Imports vLLM's engine, after and before the code in its arguments, and prints what is wrapped."""

import importlib
import json
import sys

before, after = [*sys.argv[1:], "", ""][:2]
exec(before)
core = importlib.import_module("vllm.v1.engine.core")
client = importlib.import_module("vllm.v1.engine.core_client")
exec(after)

classes = {*core.DPEngineCoreProc.__mro__, *client.DPLBAsyncMPClient.__mro__}
wrapped = {
    f"{owner.__name__}.{name}": method.rankstep_fixes
    for owner in classes
    for name, method in vars(owner).items()
    if hasattr(method, "rankstep_fixes")
}
print(json.dumps({"wrapped": wrapped, "loader": type(core.__spec__.loader).__name__}))
