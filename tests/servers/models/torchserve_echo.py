"""Echo handler for TorchServe.

The request is a JSON object: the REST body, or the gRPC input named `data`.
Keys: `echo` (returned as is), `delay` (seconds, per chunk when streaming),
`chunks` (intermediate responses sent before the last), `tag`, and `fail`
("raise", "invalid" for an error with `words` and `code`, "exit" to kill the
worker, "late" to raise after the chunks). A request with a field named `text` is a form, whose
fields come back as text. An explanation has the key `explained`.
"""

import json
import os
import time

from exec_log import REPLICA, execution, is_held, note
from ts.handler_utils.utils import send_intermediate_predict_response
from ts.utils.util import PredictionException


def parse(row):
    if "text" in row:
        return {"echo": {name: bytes(value).decode("latin-1") for name, value in row.items()}}
    body = row.get("data") or row.get("body") or {}
    return body if isinstance(body, dict) else json.loads(body)


def run(request, context):
    delay, fail = float(request.get("delay", 0)), request.get("fail")
    with execution(request.get("tag", "-")):
        if fail == "exit":
            os._exit(1)
        if fail == "invalid":
            raise PredictionException(request.get("words", "input rejected on request"), request.get("code", 400))
        if fail == "raise":
            raise RuntimeError("failed on request")
        for chunk in range(request.get("chunks", 0)):
            time.sleep(delay)
            part = json.dumps({"chunk": chunk, "replica": REPLICA})
            send_intermediate_predict_response([part], context.request_ids, "ok", 200, context)
        time.sleep(delay)
        if fail == "late":
            raise RuntimeError("failed on request")
        result = {"echo": request.get("echo"), "replica": REPLICA}
        if context.get_request_header(0, "explain") == "True":
            result["explained"] = True
        if "inputs" in request:  # Open Inference Protocol: the handler shapes the reply.
            note("received", ascii(request["inputs"]))
            result.update(
                id=request.get("id", ""),
                model_name="echo",
                model_version="1.0",
                outputs=[{**request["inputs"][0], "name": "OUTPUT0"}],
            )
        return result


def handle(batch, context):
    if batch is None:  # TorchServe's call to load the model
        while is_held():
            time.sleep(0.02)
        note("loaded", "-")
        return None
    return [run(parse(row), context) for row in batch]
