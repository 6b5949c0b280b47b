"""A file of prompts. No message quotes a line of it."""

from __future__ import annotations

import json
from pathlib import Path

from rankstep.errors import UsageError

MAX_BYTES = 64 * 2**20
Prompt = str | list[int]
_FORMS = 'write {"prompt": "text"}, {"prompt_token_ids": [1, 2]} or "text"'


def read_prompts(path: Path) -> list[Prompt]:
    where = f"--prompts {str(path)!r}"
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{where} is over {MAX_BYTES // 2**20} MB; take a sample of it")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UsageError(f"{where} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{where} is not Unicode text; save it as UTF-8") from None
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
    prompts = [_parse(line, f"{where}, line {number}") for number, line in lines if line.strip()]
    if not prompts:
        raise UsageError(f"{where} has no prompt; {_FORMS} on each line")
    return prompts


def _parse(line: str, where: str) -> Prompt:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not JSON ({getattr(error, 'msg', 'too large')})") from None
    if isinstance(value, dict):
        fields = {name.strip().lower(): content for name, content in value.items()}
        value = fields.get("prompt") or fields.get("prompt_token_ids") or fields.get("text")
    if value and isinstance(value, str):
        return value
    if value and isinstance(value, list) and all(type(t) is int and t >= 0 for t in value):
        return value
    raise UsageError(f"{where} has no prompt; {_FORMS}")
