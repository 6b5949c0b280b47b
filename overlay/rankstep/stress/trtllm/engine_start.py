"""One start of a real TensorRT-LLM engine, to its first token. Run as a program."""

from __future__ import annotations

import json
import sys


def main(arguments: str) -> None:
    from tensorrt_llm import LLM, SamplingParams

    with LLM(**json.loads(arguments)) as llm:
        [answer] = llm.generate(["Hello"], SamplingParams(max_tokens=4))
    if not answer.outputs[0].token_ids:
        raise RuntimeError("the engine started, but made no token")


# TensorRT-LLM's workers import this module again.
if __name__ == "__main__":
    main(sys.argv[1])
