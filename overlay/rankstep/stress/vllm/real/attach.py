"""`--url`: stress on servers that are already running."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from pathlib import Path

from rankstep.stress.display import Display
from rankstep.stress.run_folder import RunFolder
from rankstep.stress.verdict import Verdict
from rankstep.stress.vllm.real.access import Access, Workload
from rankstep.stress.vllm.real.drive import Target, drive, leave_resumed
from rankstep.stress.vllm.real.preflight import Deployment, examine
from rankstep.stress.vllm.scenarios import SCENARIOS
from rankstep.stress.vllm.servers.http import connected


class Attachment:
    def __init__(
        self, urls: Sequence[str], access: Access, workload: Workload, records: Path | None
    ) -> None:
        self._urls, self._access, self._workload, self._records = urls, access, workload, records
        self.deployment, self._ranks = asyncio.run(self._examine())

    def run_arm(self, arm: str, folder: RunFolder, display: Display) -> None:
        folder.new_arm_folder(arm)
        for line in self.deployment.who_runs_what():
            display.say(line)
        if asyncio.run(self._run(arm, folder, display)):
            raise KeyboardInterrupt

    async def _examine(self) -> tuple[Deployment, list[range]]:
        async with connected(self._urls, self._access.api_key, self._access.tls) as servers:
            return await examine(servers, self._workload), [server.ranks for server in servers]

    async def _run(self, arm: str, folder: RunFolder, display: Display) -> int:
        interrupts, lost = 0, False
        async with connected(self._urls, self._access.api_key, self._access.tls) as servers:
            for server, ranks in zip(servers, self._ranks, strict=True):
                server.ranks = ranks
            target = Target(servers, self.deployment, self._workload, self._records)
            folder.aftermath = "the server may be paused; POST /resume"
            try:
                for name in folder.options.scenarios:
                    interrupts = await drive(SCENARIOS[name], arm, target, folder, display)
                    result = folder.results[-1]
                    lost = result.verdict is Verdict.HANG and result.diagnosed is not None
                    if interrupts or result.verdict.failed:
                        break
            finally:
                serves = not lost and await leave_resumed(servers)
                folder.aftermath = (
                    "the server is resumed" if serves else "the server does not serve: restart it"
                )
        return interrupts
