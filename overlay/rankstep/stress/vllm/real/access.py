"""How to reach a server, and what to send it. The key never enters a run folder."""

from __future__ import annotations

import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from rankstep.errors import UsageError
from rankstep.stress.vllm.real.prompts import Prompt

# The route by which a scenario is run inside a launched API server.
INSIDE_PATH = "/rankstep/scenario"


@dataclass(frozen=True)
class Access:
    """The credentials for a server."""

    api_key: str = field(default="", repr=False)
    tls: ssl.SSLContext | bool = True


@dataclass(frozen=True)
class Workload:
    """The prompts and the update that a server is sent."""

    megabytes: float
    # The user's own method and its arguments, in the place of rankstep's all-reduce.
    rpc: Sequence[str] = ()
    prompts: Sequence[Prompt] = field(default=(), repr=False)
    # Whether rankstep's all-reduce leaves the devices alone, because one is nearly full.
    on_host: bool = False

    def update_words(self, version: str) -> Sequence[str]:
        own = ["rankstep_all_reduce", version, str(self.megabytes)]
        return self.rpc or own + ["host"] * self.on_host


def make_access(api_key: str, ca_file: Path | None, insecure: bool) -> Access:
    key = api_key.strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("the API key has a character that cannot go into a header")
    try:
        tls = ssl.create_default_context(cafile=ca_file.expanduser()) if ca_file else not insecure
    except OSError as error:
        raise UsageError(f"--ca-file {str(ca_file)!r} is no certificate: {error}") from None
    return Access(key, tls)


def server_url(text: str) -> str:
    """Also takes `host:port`, and the `/v1` that an OpenAI client is given."""
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if "@" in text:
        raise UsageError("--url must not hold a password; give the key in VLLM_API_KEY")
    if not valid or parts.query or parts.fragment:
        raise UsageError(f"--url {text!r} is not like http://host:8000")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
