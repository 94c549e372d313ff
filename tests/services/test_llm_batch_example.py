import itertools
import json
from collections import Counter
from importlib.util import find_spec

import pytest
from support.pipelines import EXAMPLES, json_server, storm


@pytest.mark.skipif(not find_spec("openai"), reason="testbed: openai is not installed")
@pytest.mark.slow
def test_each_answer_is_stored_once_through_throttling_dropped_connections_and_random_stops(victims, store, tmp_path):
    prompts = [f"{number}\n" for number in range(4)]
    (tmp_path / "prompts").write_text("".join(prompts))
    expected = [json.dumps({"prompt": prompt, "answer": str(int(prompt) * 2)}) + "\n" for prompt in prompts]
    fates, met = itertools.cycle(["answer", "throttle", "answer", "answer", "drop", "answer", "answer"]), Counter()

    def answer(path, headers, body):
        met[fate := next(fates)] += 1
        if fate == "throttle":
            return 429, {"error": {"message": "slow down"}}
        if fate == "answer":
            return 200, {"choices": [{"text": str(int(body["prompt"]) * 2)}], "usage": {"total_tokens": 20}}

    def start(dataset):
        env = store.environment() | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "dummy", "MODEL": "mock"}
        env |= {"RPM": "600000", "TPM": "30000000"}
        victims.start(EXAMPLES / "llm_batch.py", str(tmp_path / "prompts"), dataset.url, seconds=0.001, env=env)

    with json_server(answer) as url:
        storm(victims, store, start, lambda: iter([expected]))
    assert met["throttle"] and met["drop"]
