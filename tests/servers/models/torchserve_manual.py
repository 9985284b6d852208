"""The handler of the manual's TorchServe models. It answers with the names of the fields, and "llama" streams first."""

from ts.handler_utils.utils import send_intermediate_predict_response


def handle(batch, context):
    if batch is None:  # TorchServe's call to load the model
        return None
    if context.model_name == "llama":
        send_intermediate_predict_response(["Hello"], context.request_ids, "ok", 200, context)
    return [{"fields": sorted(row)} for row in batch]
