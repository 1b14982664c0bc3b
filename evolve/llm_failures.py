"""Tell apart the failed model calls that pass with time, those that one prompt caused, and those that end a run."""

import email.utils
import re
import time
from dataclasses import dataclass
from typing import Any

from device_agents.records import InfrastructureError, InputError
from evolve.llm_endpoint import Endpoint

MAX_RETRY_AFTER_S = 3600.0

_NO_QUOTA = re.compile(r"insufficient[_ ](quota|credits|balance)|credit balance is too low|billing_hard_limit", re.I)
_BAD_KEY = re.compile(r"api[_ ]key[_ ](is )?(not valid|invalid)|(missing|locate) credentials|missing \w+ api key", re.I)
_BAD_MODEL = re.compile(
    r"model_not_found|(invalid|unknown|no such) model|not a valid model|model\b.{0,120}(not found|not exist)", re.I
)
_BAD_PROMPT = re.compile(
    r"context[_ ]?(length|size|window)|prompt is too long|too many tokens|request too large"
    r"|content[_ ]?(filter|policy|management)|invalid_prompt",
    re.I,
)


class PromptRefused(Exception):
    """The server will not take this prompt, which is too long or was filtered. Other prompts may pass."""


class ModelOut(Exception):
    """This model is not answering, and another may be. Nothing is wrong with the prompt."""


class QuotaSpent(InfrastructureError):
    """The account has no quota or credit left for a model."""


@dataclass(frozen=True)
class Outage:
    """A failure that time may mend."""

    cause: str
    retry_after_s: float = 0.0


def diagnose(error: Exception, endpoint: Endpoint, has_answered: bool) -> Outage | Exception:
    """An `Outage` to wait out, or the exception to raise. `has_answered` says that an earlier call succeeded."""
    chain = _chain(error)
    kinds = " ".join(type(link).__name__ for link in chain)
    response = _error_response(chain)
    status = None if response is None else response.status_code
    text = endpoint.redact(_body(response) or str(error))[:20_000]
    said = _gist(text)
    server = f"the server at {endpoint.address}"

    if status == 402 or _NO_QUOTA.search(text):
        return QuotaSpent(f'the quota for the model "{endpoint.model}" is used up; {server} said: {said}')
    if status != 429 and (status == 413 or _BAD_PROMPT.search(f"{kinds} {text}")):
        return PromptRefused(f"{server} refused the prompt: {said}")
    if status in (401, 403) or _BAD_KEY.search(text):
        # Servers echo part of a wrong key, which redaction would miss, so their words are left out.
        return InputError(f'{server} refused the key for the model "{endpoint.model}": check {endpoint.key_variable}')
    if status in (404, 405) or (status == 400 and _BAD_MODEL.search(text)):
        return InputError(
            f'{server} does not serve the model "{endpoint.model}": check the name, and the address '
            f"(most end in /v1). It said: {said}"
        )
    if "UnsupportedParamsError" in kinds or isinstance(chain[-1], ImportError):
        return InputError(f'the model "{endpoint.model}" cannot be called as configured: {said}')
    if "Timeout" in kinds and status is None:
        return Outage("no answer in time")
    if status is None:
        cause = "no connection" if re.search("Connect|Read|Protocol", _transport(chain)) else "a malformed reply"
        detail = _gist(endpoint.redact(str(chain[-1])))[:120]
        return Outage(f"{cause} ({detail})" if detail else cause)
    if status >= 500 or status in (408, 409, 425, 429):
        return Outage(f"HTTP {status}: {said}", _retry_after_s(response))
    # The settings are the same in every call, so once one has passed only the prompt can be at fault.
    if has_answered:
        return PromptRefused(f"{server} refused the prompt (HTTP {status}): {said}")
    return InputError(f'{server} refused a request for the model "{endpoint.model}" (HTTP {status}): {said}')


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    return chain


def _from_transport(chain: list[BaseException]) -> list[BaseException]:
    """litellm makes up a status and a response for failures that had none, so only its causes are believed."""
    return [link for link in chain if not type(link).__module__.startswith("litellm")]


def _transport(chain: list[BaseException]) -> str:
    return " ".join(type(link).__name__ for link in _from_transport(chain))


def _error_response(chain: list[BaseException]) -> Any:
    responses = (getattr(link, "response", None) for link in _from_transport(chain))
    return next((response for response in responses if getattr(response, "status_code", 0) >= 300), None)


def _body(response: Any) -> str:
    """litellm's message drops the error's code, which is what tells an empty quota from a rate limit."""
    try:
        return "" if response is None else response.text
    except RuntimeError:  # the body was never read
        return ""


def _retry_after_s(response: Any) -> float:
    value = response.headers.get("retry-after") or "0"
    try:
        seconds = float(value) if value[0].isdigit() else _seconds_until(value)
    except (ValueError, OverflowError):
        return 0.0
    return min(max(seconds, 0.0), MAX_RETRY_AFTER_S)


def _seconds_until(http_date: str) -> float:
    return email.utils.parsedate_to_datetime(http_date).timestamp() - time.time()


def _gist(text: str) -> str:
    """The server's own words, on one line, without the names of the exceptions that litellm wrapped them in."""
    quoted = re.search(r"""["']message["']: ?(["'])(.+?)(?<!\\)\1""", text)
    words = quoted[2] if quoted else re.sub(r"^(?:[\w.]+(?:Error|Exception)\w*(?::| -) )+", "", text)
    return "".join(filter(str.isprintable, " ".join(words.split())))[:240]
