"""Uses an `AsyncLLM` that was built outside any event loop, as scripts do."""

import asyncio
import gc
import json
import weakref
from pathlib import Path

from rankstep.stress.cpu.front_end import start_front_end
from rankstep.stress.gates import coordinator_held
from rankstep.stress.group import Group, eventually
from rankstep.stress.options import Options


async def observe(llm):
    group = Group(llm, 2, Path("history.jsonl").absolute())
    await llm.collective_rpc("begin_scenario", args=(str(group.history_path),))

    await group.pause("keep")
    group.submit(0)
    await llm.wait_for_requests_to_drain(60)
    await asyncio.sleep(0.5)
    steps_while_paused = group.history_path.read_text().count('"enter"')
    await group.resume()
    await group.settle()

    async with coordinator_held(group):
        request = group.submit(1, max_tokens=100)
        await eventually(lambda: group.was_sent(request), 60)
        drain = asyncio.create_task(llm.wait_for_requests_to_drain(60))
        drained_early = await eventually(drain.done, 0.5)
    await drain
    await group.drain()
    return {"steps_while_paused": steps_while_paused, "drained_early": drained_early}


llm = start_front_end(Options((), ()))
report = asyncio.run(observe(llm))
client = weakref.ref(llm.engine_core)
report["filter_holds_client"] = any(
    referent is client() for referent in gc.get_referents(vars(client().first_req_send_socket))
)
llm.shutdown()
print(json.dumps(report))
