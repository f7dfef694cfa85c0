"""A job that only the function's timeout can end. The rehearsal adds it to its own copy of the sample app."""

import signal
import time
from typing import Any

from eachturn import Context, Row, job


@job(notify=("completed",))
def handler(data: dict[str, Any], ctx: Context) -> None:
    def greet(subscription: Row) -> None:
        ctx.sdk.send_email("billing", to=subscription["email"], subject="Your plan is changing", body="Hello.")
        if subscription["uid"] == data["hang_at"] and ctx.job.attempt == 0:
            # Like a call stuck in a C library, this cannot be interrupted by eachturn's own time limits.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM})
            time.sleep(3_600)

    ctx.job.each("subscriptions", {"status": "past_due"}, greet, page_size=5)
