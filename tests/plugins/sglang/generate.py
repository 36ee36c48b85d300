"""Runs SGLang's whole engine, and prints the tokens. Its processes import this file again."""

import json
import sys

import sglang_stand_ins  # noqa: F401

if __name__ == "__main__":
    import sglang

    options, prompts = map(json.loads, sys.argv[1:])
    engine = sglang.Engine(**options)
    try:
        greedy = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        results = engine.generate(input_ids=prompts, sampling_params=greedy)
        print("\ntokens:", json.dumps([result["output_ids"] for result in results]), flush=True)
    finally:
        engine.shutdown()
