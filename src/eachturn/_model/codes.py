"""What each error code means. `make docs` reads this text, and nothing imports it. A new code needs a line here.

A failed row, a run and a refused request each have a code. An error that is not eachturn's is recorded under its own
`code`, such as Stripe's `card_declined`, or else under its class's name. [Limits](limits.md) has the figures behind
these codes.

## A row fails

The row is recorded as failed, and the loop goes on to the next. `retry_failed` runs it again.

JOB_ERROR: The job raised an `EachturnError` of its own, with no code.
JOB_ITEM_TIMEOUT: The row took longer than `row_timeout`.
JOB_ITEM_KEY: The `key=` of `each_in` gave `None`, a value that cannot be stored, or the same value as for another item
    in this turn. At least the last 10,000 are remembered.
ROW_DIVERGED: The row ran again, and eachturn cannot tell which of its acts are already made: an act has changed, an
    update may build on its own first value, a replay ended before an act that it had made, or a read that was too large
    to keep has changed. It also means that a row which had acted has left its filter or its source. The message says
    which, and [the rules](rules.md) say why.
ROW_UNFINISHED: An earlier run made a call for this row, or may have, and did not finish the row.
ROW_SKIPPED: The run was stuck on this row, and was resumed with `skip_row`.
ROW_OVER_LIMIT: The row's next call would have passed `money_per_row`, and was not made.
AMOUNT_UNKNOWN: The job has a money limit, and the amount of a Stripe write cannot be known before it is made. State it
    with `sdk.moving`, and send `retry_failed`.
RESULT_FORGOTTEN: The row came to a `with_idempotency` block, a `write_sql` or a Stripe write whose result `forget` has
    erased.
BLOCK_TOO_LARGE: A `with_idempotency` block made more calls than its record holds, which is about 700. Use a block for
    each call.
ITEM_FAILED: The function called `Batch.fail` for this item, and gave no code of its own.
ITEM_LEFT_FILTER: Another writer deleted the item, or took it out of the filter, after its batch had made a call, so its
    update was not made. In a transaction this is raised as `ConditionFailed`.
CONDITION_FAILED: A write found its primary key already in use, its row missing, or a row that does not match `where`.
INVALID_VALUE: A value cannot be stored or compared, such as a time with no zone, or a count that is not a number below
    10^18. In a loop's own filter, such a value is `JOB_SETUP`.
VALUE_NOT_KEPT: Under `collect=True`, the row returned a value that cannot be stored or is too large. `retry_failed`
    repeats none of its acts.
OUT_OF_REACH: The job asked for another organisation's row, or changed a `fixed` column.
TRANSACTION_INVALID: A transaction writes to two databases, or to one and DynamoDB, or is past DynamoDB's limits, or
    writes twice to one DynamoDB row. `write_sql` inside `with_transaction` or `with_idempotency` also gives this.
TRANSACTION_IN_DOUBT: A DynamoDB transaction of exactly 100 writes was cut off, and may have been made. Look at its
    rows, and send `settle`.
EMAIL_BAD_ADDRESS: An address is not valid or has a local part that is not ASCII, or there are too many recipients.
EMAIL_PLACEHOLDER_MISSING: A placeholder, or a value in a template, is missing or `None`.
EMAIL_TEMPLATE_FAILED: A template cannot use a value, such as a float for money or an unknown time zone.
EMAIL_LIST_RULE: Mail to a contact list has several recipients, its own `List-Unsubscribe` or too many unsubscribe
    links, or other mail has such a link.
EMAIL_INVALID: The email is past one of the [limits](limits.md#email), or has text that a structured header or an
    attachment's charset cannot hold.
EMAIL_REJECTED: SES refused this message.
EMAIL_IN_DOUBT: SES may have accepted the email, so it is not sent again.
STRIPE_IN_DOUBT: A Stripe write may have been made, and Stripe may have forgotten its idempotency key.
STRIPE_MISMATCH: A Stripe write differs from one that the row has already made.
EFFECT_IN_DOUBT: A call to another service may have been made, so it is not made again.
NOT_MADE: A call to another service certainly had no effect, so a retry may make it.
HTTP_REFUSED: The address is not an HTTP URL, not public or not the connection's own, or there were too many redirects,
    or the `signing_secret` is malformed.

## A turn fails

The turn is taken again after a wait. If it keeps failing, the run stops and the owner is told.

JOB_SETUP: The job or its settings have a mistake, such as an option out of range, an act in a source, or a new call on
    the way back to a loop.
JOB_INVALID_CURSOR: A cursor or position cannot be stored, is too large or did not move. A source that goes round in a
    circle, or ignores its cursor, stops the run at once.
JOB_STEP_CHANGED: The handler no longer fits the steps that its run has recorded.
JOB_TIMEOUT: The turn took longer than its `timeout`.
JOB_LEASE_EXPIRED: The function was killed.
JOB_TURN_FAILED: The job raised `FailTurn`.
JOB_TRY_REPEATED: A live try was the [repeat of a slow one](events.md#repeated-events).
JOB_NOT_DRY: A dry try refused a call that the job made by itself, outside `ctx.sdk`.
VALUES_MISSING: Some rows were done without `collect=True`, or their values have expired, 97 days after the run began.
FILE_NOT_WRITTEN: S3 refused the file of `write_results`, or the file is past a [limit](limits.md#files).
FILE_INVALID: A file cannot be read as rows, could be read in more than one way, or has a record that is too long.
FILE_CHANGED: A file changed while the run was reading it.
FILE_UNREADABLE: A file is missing, or may not be read.
TABLE_UNAVAILABLE: One of your DynamoDB tables is missing, denies access or does not answer.
LOG_UNAVAILABLE: One of eachturn's own tables is missing, denies access or does not answer.
DATABASE_UNAVAILABLE: A PostgreSQL database cannot be reached, refuses the login, is failing over or full, or lacks a
    table, column or privilege. A lost connection is first replaced, up to twice. A deadlock or a serialization failure
    is tried again until the row's time is up.
DATABASE_SETUP: A database's URL, secret or `ca_file` cannot be used, or the table of markers is missing and the role
    cannot create it.
SES_LIST_MISSING: SES has no such contact list or topic.
SES_SENDER_UNVERIFIED: SES has not verified the sender.
SES_REFUSED: SES refuses the account or its permissions.
SES_UNREACHABLE: SES cannot be reached.
STRIPE_BAD_KEY: The connection's secret, or the API key in it, cannot be used.
STRIPE_UNREACHABLE: Stripe cannot be reached.
HTTP_BAD_SECRET: The connection's secret cannot be used.
HTTP_UNREACHABLE: The connection's service cannot be reached.
CALLS_UNANSWERED: Three calls in succession to one service went unanswered.
JOURNAL_DAMAGED: Part of the run's journal was changed or deleted in `LogTable`. After a kill, later runs could then
    repeat its last calls, so the stopped run counts as unfinished for `overlap` until you cancel it.
NEWER_FORMAT: A later release of eachturn wrote the record. It is left as it is.

## The run is held

The run waits, and then carries on by itself.

JOB_HELD: The job raised `Hold`.
TURNS_PER_DAY: The stack has reached its daily limit of turns. The run looks again every 15 minutes.
JOB_PLANNING: A job with `approval` waits for its plan. It looks again after 5 seconds to 5 minutes.
JOB_LIMIT_SHARED: Other lanes or runs have reserved the rest of a limit. The run looks again after 10 seconds, and then
    less often, up to every 2 minutes.
TABLE_THROTTLED: DynamoDB kept throttling.
SES_DAILY_QUOTA: SES's daily quota is used up. The run tries again in 15 minutes.
SES_THROTTLED: SES is throttling. The run tries again in 30 seconds.
STRIPE_BUSY: Stripe kept answering 409 or 429.
HTTP_BUSY: The service kept answering 429, or asked for a wait of more than 10 seconds. A row whose request still gets a
    429 after an hour fails with this code.

## The run is paused

The run waits for a person to approve or reject it.

JOB_LIMIT_REACHED: The next row or act would pass one of the job's `Limits`. A live try fails instead.
JOB_CANARY: The rows of the job's `canary` are done. A live try fails instead.
JOB_NEEDS_APPROVAL: The plan of a job with `approval` is ready.
JOB_APPROVAL_LAPSED: The run had begun and there was a deploy, or its retry came after the approval had expired.

## The run stops

The owner is told. Unless it says otherwise here, you can mend the cause and resume the run.

JOB_MAX_FAILURES: More rows failed than the loop's `max_failures`.
JOB_ROWS_UNFINISHED: Five rows in succession made a call and did not finish. Mend the cause, resume, and then retry.
JOB_MAX_TURNS: The run took `max_turns` turns that succeeded or earned it new attempts.
JOB_TOO_MANY_STEPS: The run has too many steps, or they take too much room to store.
JOB_CHAIN_TOO_LONG: Too many runs in succession were each started by the one before.
JOB_HELD_TOO_LONG: The run was held for 48 hours without progress.
JOB_PLAN_FAILED: The plan of a job with `approval` stopped or was cancelled. A resume plans again.
JOB_APPROVAL_EXPIRED: Nobody approved the plan in time, so the run is cancelled.
JOB_NEEDS_ALL_ROWS: A run that was started for some `rows` needs a call that is outside the loops, or goes on with
    `ctx.job.next` and has no loop.
JOB_EXPIRED: Too long has passed since the run's last checkpoint, or since its start. It cannot be resumed.

## Notices

These change nothing in the run. All but the last are sent to the owner.

JOB_APPROVAL_DUE: A run waits for approval, and a quarter of `approve_within` is left.
JOB_STUCK: The run has not been able to move for 2 hours. It goes on when it can.
JOB_LATE: The run did not end within the job's `expect_within`.
JOB_LEFT_WAITING: The run has been paused or held for 36 hours.
JOB_ALL_FAILED: Every row of a step failed. It is sent if the job's `notify` has "all_failed", as it does by default.
JOB_EMPTY: The run found no rows. It is sent if the job's `notify` has "empty".
JOB_FOLLOWERS_WAIT: Jobs that follow this one will start only once its failed rows have been retried or dismissed.
JOB_RETRY_DIFFERS: In a retry, an act outside the loops would have differed from the first run's, and was not made.
JOB_STEPS_MISSED: A step has missed rows, such as those that a retry finished in an earlier step.
JOB_LEASE_LOST: A turn outlived its lease, and its progress is ignored. This is seen only in the logs.

## A request is refused

Nothing was changed. The function [refuses an event](events.md#refusals) with these, and `Client` raises `Refused`.

BAD_EVENT: A field is missing, unknown or malformed.
UNKNOWN_ACTION: There is no such action. `choices` has the actions.
UNKNOWN_HANDLER: The app's `jobs` package has no such module. `choices` has the handlers.
UNKNOWN_JOB: The job has no runs. `choices` has the jobs that have some.
UNKNOWN_RUN: No run has that id or uid. `choices` has the newest 100 runs.
WHICH_RUN: The event names no run, and could be meant for several. `choices` has them.
NO_RESULTS: No loop of the run has `collect=True`.
WHICH_STEP: Several loops of the run have `collect=True`, or the one named does not. `choices` has those that do.
RUN_IS_LANE: A lane is steered through its parent, which is in `choices`.
RUN_IS_PLAN: A plan can only be read or cancelled.
WRONG_STATUS: The action does not apply to a run with that status.
NEEDS_FORCE: The run was cancelled, or a run that started later may have handled its rows.
NEEDS_APPROVAL: A resume cannot carry on a run that waits for approval, unless a deploy or a new day or month may have
    made room.
STALE_APPROVAL: The run waits at another pause than the one named.
LIMIT_TOO_LOW: The approval states no limit under which the next act could be made.
PLAN_OUTDATED: There was a deploy after the plan. Nothing is approved, and the run plans again.
SECOND_PERSON: The job requires an approver who is named, and who did not start the run.
TOO_OLD: The run can no longer be resumed, approved or retried, or a backfill reaches back past `keep_runs_days`.
ALREADY_RETRIED: A later retry has taken the run's place.
WOULD_OVERLAP: Another run of the job is unfinished. It is in `choices`.
RUN_EXISTS: The job has a run for that time, with another handler or data.
KEY_REUSED: This `key=` has already started a run with another handler, data, organisation or time.
BAD_PARAMS: `data` has an unknown name or a wrong type. This also fails a row that calls `ctx.job.start`, and stops a
    run whose job has changed its parameters.
BAD_OVERLAP_KEY: The job's `overlap_key` raised an error, or returned something that cannot name a lock.
JOB_BROKEN: `describe` could not load the job.
NO_BACKFILL: `cancel_backfill` found nothing to cancel.
RUN_CHANGED: The event gave a `state`, and the run has been resumed, retried or dismissed since.
NO_SUCH_FAILURE: One of `rows`, `codes` or `causes` fits no failed row, or all are dismissed. `choices` has the codes.
NOTHING_TO_SETTLE: The job has no such call in doubt or unfinished row.
AMBIGUOUS: `settle` names no `row` or `key`, or one that fits several calls. `choices` has the `key` of each.
UNDER_WAY: The call to settle is less than 5 minutes old and its run is going, or its record has just changed.
CALL_SUCCEEDED: `settle` says that a call did not happen, but the service's success is on record.
TRIED_AGAIN: The call has been tried again since `made_at`.
NOT_THAT_CALL: Stripe's `id` is missing, or its object cannot be what the call made.

## The client and the command line

Only `Client` and the commands give these.

BAD_NAME: The name of a job, run, organisation or schedule, or a `key=`, is empty, too long or not one line of text.
UNKNOWN_STACK: The stack does not exist.
UNKNOWN_PROFILE: The AWS profile does not exist.
NO_REGION: The region is missing or malformed.
STACK_INCOMPLETE: The stack lacks an output that the call needs, or `Client` was not given that name. Run `eachturn
    sync`, and deploy.
BAD_PAGE: `start` is not the `next` of a page of failed rows.
UNKNOWN_SCHEDULE: No schedule matches.
WHICH_SCHEDULE: Several schedules match.
DECLARED_SCHEDULE: `put` or `delete` was meant for a schedule that the job's code declares.
SCHEDULES_MEET: The new schedule would fire together with another of the same job and organisation that has other
    parameters, and the job has no `overlap_key`.
NO_SCHEDULE: A backfill has no schedule with fixed times.
TOO_MANY_FIRINGS: A backfill covers more scheduled times than it may.
NO_CREDENTIALS: No AWS credentials were found.
BAD_CREDENTIALS: The AWS credentials are wrong or have expired.
ACCESS_DENIED: The credentials lack a [permission](commands.md#permissions).
UNREACHABLE: AWS cannot be reached.
AWS_ERROR: AWS answered with some other error.
LOGS_UNREADABLE: The log group is missing, or may not be read.
THROTTLED: Lambda throttled the function for a minute. Nothing was changed.
ANSWER_LOST: The function's answer did not arrive. A change may have taken effect.
FUNCTION_FAILED: The function failed. A change may have taken effect.
STILL_RUNNING: `wait` ran out of time.
"""
