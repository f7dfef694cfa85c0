"""One loop over the table. `data` names the work to do on a row, and the rest of it is the loop's options."""

import time

from benchmarks.contenders.work import BODY, SUBJECT, payment_of


def handler(data, ctx):
    def mail(row):
        ctx.sdk.send_email("billing", to=row["email"], subject=SUBJECT, body=BODY, data=row)

    def mail_ready(row):
        from benchmarks.app.receipts import READY

        ctx.sdk.send_email("billing", to=row["email"], **READY)

    def mail_rendered(row):
        from benchmarks.app.receipts import to_render

        ctx.sdk.send_email("billing", to=row["email"], **to_render(row))

    def update(row):
        ctx.sdk.update("rows", row, {"handled": True})

    def mail_and_update(row):
        mail(row)
        update(row)

    def bill(row):
        payment = ctx.sdk.stripe("payments").v1.payment_intents.create(payment_of(row))
        ctx.sdk.create("charges", {"uid": payment.id, "row": row["uid"]})
        update(row)

    def post(row):
        ctx.sdk.http("api").post("/messages", json=row).raise_for_status()

    def push(batch):
        ctx.sdk.http(api).post("/messages", json=batch).raise_for_status()

    def nothing(row):
        pass

    def wait(row):
        time.sleep(0.1)

    def fail(row):
        raise ValueError("This row cannot be handled.")

    def bill_and_fail(row):
        bill(row)
        # Only every other row fails, since five unfinished rows in succession stop the run.
        if int(row["uid"][-1]) % 2:
            fail(row)

    options = dict(data)
    api = options.pop("api", "api")
    acts = mail, mail_ready, mail_rendered, update, mail_and_update, bill, post, push
    work = {one.__name__: one for one in (*acts, nothing, wait, fail, bill_and_fail)}[options.pop("work")]

    def work_and_report(row):
        work(row)
        return {"uid": row["uid"], "email": row["email"], "cents": 4_900}

    read_back = options.pop("read_back", False)
    result = ctx.job.each("rows", {}, work_and_report if options.get("collect") else work, **options)
    return sum(1 for _ in result.values()) if read_back else None
