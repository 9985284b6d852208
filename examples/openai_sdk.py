"""OpenAI's SDK with one changed import. It needs the extra `openai`.

    python openai_sdk.py 10.0.3.7:8000,10.0.3.9:8000/v1 my-model

Stop the replica that is generating while this runs, and the story goes on from the other.
"""

import os
import sys

from resilient_infer.openai import OpenAI  # was: from openai import OpenAI

base_url, model = sys.argv[1:]

with OpenAI(base_url=base_url, api_key=os.environ.get("LLM_API_KEY", "none")) as llm:
    messages = [{"role": "user", "content": "Tell a story"}]
    for chunk in llm.chat.completions.create(model=model, messages=messages, max_tokens=64, stream=True):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()
