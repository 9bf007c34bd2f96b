"""Finding out, before any long work, whether an endpoint serves the model."""

import asyncio
from collections.abc import Sequence

from kopt.agents.endpoint.chat import Question, Reply, Tool
from kopt.agents.endpoint.client import GREETING, Client, Endpoint, RetryPolicy
from kopt.agents.endpoint.dialect import Dialect
from kopt.agents.endpoint.replies import Failure, to_reply
from kopt.errors import ResourceError
from kopt.options import Options, credentials
from kopt.progress import Progress

PATIENCE_S = 10.0

_REMEDIES = {
    0: "Check --llm-url, and that the server is running. If it is only slow, raise --llm-timeout.",
    200: "Check that --llm-url is the API's base URL, which usually ends in /v1, and check --llm-model.",
    401: "Set KOPT_API_KEY to a key that this endpoint accepts.",
    402: "Add credit to the account.",
    403: "Set KOPT_API_KEY to a key that may use this model.",
    404: "Check --llm-model, and that --llm-url is the API's base URL, which usually ends in /v1.",
    429: "Lower --concurrency, or raise the account's quota.",
}


async def check_endpoint(options: Options, request: str = "", tools: Sequence[Tool] = ()) -> Reply | None:
    """The reply to one small request, or None if the endpoint is only busy. Raises UsageError or ResourceError.

    It waits as long as for any reply, because Ollama stops loading a model when its client leaves.
    """
    endpoint = Endpoint(str(options.llm_url), credentials(options.llm_options))
    question = Question([{"role": "user", "content": request}], tuple(tools)) if request else GREETING
    retries = RetryPolicy(options.llm_timeout, delays=(0.5, 1.0), heed_server=False, slow_attempts=1)
    client = Client(endpoint, str(options.llm_model), retries, Dialect.streaming(options.llm_options))
    waiting = f"Waiting for {endpoint.shown}, which may be loading the model"
    notice = asyncio.get_running_loop().call_later(PATIENCE_S, Progress(options.quiet).say, waiting)
    try:
        outcome = await client.attempt(question)
    finally:
        notice.cancel()
        await client.close()
    if not isinstance(outcome, Failure):
        return to_reply(outcome, question, endpoint.secrets)
    if outcome.status != 429:
        raise ResourceError(explain(endpoint, outcome))
    return None


def explain(endpoint: Endpoint, failure: Failure) -> str:
    if 300 <= failure.status < 400:
        remedy = "A redirect is not followed, as the key would go with it. Give the final address as --llm-url."
    else:
        remedy = _REMEDIES.get(failure.status, "Check --llm-model, any --llm-option, and the server's log.")
    return f"The LLM endpoint {endpoint.shown} failed: {str(failure).rstrip('.')}. {remedy}"
