"""Whether SES's daily quota will last for the emails that a run has yet to send."""

from __future__ import annotations

from typing import Any

from eachturn._model.run import ACTIVE, Run
from eachturn._store.aws_errors import AWS_ERRORS, aws_code
from eachturn._store.runtime import Runtime


def outlook(runtime: Runtime, run: Run) -> dict[str, Any] | None:
    """None unless the run is unfinished and has been sending. `lasts` is None if that cannot be told."""
    measure, progress = run.steps[-1].measure if run.steps else None, run.progress
    if run.status not in ACTIVE or not (progress and measure and measure.emails):
        return None
    needed = progress["emails_left"]
    try:
        quota = runtime.client("sesv2").get_account()["SendQuota"]
    except AWS_ERRORS as error:
        said = f"SES's quota could not be read: {aws_code(error)}."
        remedy = " That needs ses:GetAccount, which `eachturn sync` grants." * ("AccessDenied" in said)
        return {"left": None, "needed": needed, "lasts": None, "text": said + remedy}
    if quota["Max24HourSend"] < 0:
        return {"left": None, "needed": needed, "lasts": True, "text": "SES's daily quota is unlimited."}
    left = max(0, int(quota["Max24HourSend"] - quota["SentLast24Hours"]))
    said, lasts = f"SES's daily quota has {left:,} emails left", None if needed is None else needed <= left
    if needed is not None:
        verdict = "It will last." if lasts else "It will not last, and the run will be held until there is room."
        said += f", and the step needs about {needed:,}. {verdict}"
    return {"left": left, "needed": needed, "lasts": lasts, "text": said + "." * (needed is None)}
