"""Every name in our spans and metrics. Those without our prefix come from OpenTelemetry's semantic conventions."""

SCOPE = "resilient_infer"

# Settings
DISABLED = "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"
BY_REPLICA = "RESILIENT_INFER_METRICS_BY_REPLICA"

# Headers
TRACE_HEADERS = ("traceparent", "tracestate")

# Attributes
ERROR_TYPE = "error.type"
SERVER_ADDRESS, SERVER_PORT = "server.address", "server.port"
PEER_ADDRESS, PEER_PORT = "network.peer.address", "network.peer.port"
RPC_SYSTEM, RPC_METHOD, RPC_STATUS = "rpc.system.name", "rpc.method", "rpc.status_code"
FORMER_RPC_STATUS = "rpc.response.status_code"  # the conventions have renamed it, and dashboards may still read it
HTTP_METHOD, HTTP_STATUS, HTTP_RESENDS = "http.request.method", "http.response.status_code", "http.request.resend_count"
URL = "url.full"
GEN_AI_TASK, GEN_AI_MODEL, GEN_AI_PROVIDER = "gen_ai.operation.name", "gen_ai.request.model", "gen_ai.provider.name"
GEN_AI_FIRST_CHUNK = "gen_ai.response.time_to_first_chunk"
OTHER = "_OTHER"  # stands for values that a metric has no room for

TARGET = "resilient_infer.target"
OPERATION = "resilient_infer.operation"
MODEL = "resilient_infer.model"
MODEL_VERSION = "resilient_infer.model_version"
OUTCOME = "resilient_infer.outcome"
ATTEMPT_COUNT = "resilient_infer.attempts"
RESUMPTION_COUNT = "resilient_infer.resumptions"
WAITED = "resilient_infer.waited"
REPLICA = "resilient_infer.replica"
KIND = "resilient_infer.kind"
ABANDONED = "resilient_infer.abandoned"
BUDGET = "resilient_infer.budget"
STATE = "resilient_infer.state"

# Metrics: name, unit, description
CALL_DURATION = "resilient_infer.call.duration", "s", "Calls, with all their waits and attempts"
CALL_WAIT = "resilient_infer.call.wait", "s", "Time that a call spent with no attempt in flight, if any"
ATTEMPT_DURATION = "resilient_infer.attempt.duration", "s", "Single requests to one replica"
RETRIES = "resilient_infer.retries", "{attempt}", "Attempts sent after one had failed or got stuck"
HEDGES_SENT = "resilient_infer.hedges.sent", "{attempt}", "Copies of slow calls"
HEDGES_WON = "resilient_infer.hedges.won", "{attempt}", "Copies of slow calls that answered first"
RESUMPTIONS = "resilient_infer.resumptions", "{resumption}", "Times that a stream went on from another attempt"
FIRST_CHUNK = "gen_ai.client.operation.time_to_first_chunk", "s", "From the start of a call to its first token"
CALLS_SHED = "resilient_infer.calls.shed", "{call}", "Calls refused in order to limit load"
BUDGET_REFUSALS = "resilient_infer.budget.refusals", "{attempt}", "Retries and hedges that a budget did not allow"
EJECTIONS = "resilient_infer.ejections", "{ejection}", "Replicas taken out, as a whole or for one model"
REPLICAS = "resilient_infer.replicas", "{replica}", "Replicas by state"

# The conventions' buckets end at 10 s, and models take from a millisecond to minutes.
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0)
