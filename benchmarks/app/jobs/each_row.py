"""One loop over the table. `data` names the work to do on a row, and the rest of it is the loop's options."""

import time

from benchmarks.contenders.work import BODY, SUBJECT


def handler(data, ctx):
    def mail(row):
        ctx.sdk.send_email("billing", to=row["email"], subject=SUBJECT, body=BODY, data=row)

    def nothing(row):
        pass

    def wait(row):
        time.sleep(0.1)

    def fail(row):
        raise ValueError("This row cannot be handled.")

    options = dict(data)
    work = {"mail": mail, "nothing": nothing, "wait": wait, "fail": fail}[options.pop("work")]
    ctx.job.each("rows", {}, work, **options)
