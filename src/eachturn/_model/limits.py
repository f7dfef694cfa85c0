"""Periods, in seconds, and sizes that more than one module depends on. `make docs` lists the `#:` comments."""

DAY = 86_400

#: Runs: A turn saves a checkpoint every {period}.
STATE_FLUSH_INTERVAL = 5
#: Runs: A turn notices a pause or a cancel within about {period}.
HALT_CHECK_INTERVAL = 1
#: Runs: A run expires {period} after its last checkpoint, and then cannot be resumed.
STATE_TTL = 30 * DAY
#: Runs: A cancelled run can be resumed for {period}.
CANCELLATION_PERIOD = 3 * DAY
#: Runs: A run can go on, or be retried, for {period} from its start.
RUN_LIFETIME = 90 * DAY
#: Loops: A `delay` may be up to {period}.
MAX_DELAY = STATE_TTL - DAY
#: Runs: A turn's `timeout` may be 1 to {count} seconds.
MAX_TIMEOUT = 3_600
#: Runs: A run that is held by a daily quota looks again every {period}.
HOLD_INTERVAL = 900

#: Calls: An act with a `key=` is remembered for {count} days, as by default is a `with_idempotency` block.
KEEP_DAYS = 400
#: Operating: `keep_runs_days` must be at least {count}, since a run's log entries outlive its last retry by a week.
MIN_KEEP_RUNS_DAYS = 97
#: Loops: A page has {count} rows by default.
PAGE_SIZE = 200
#: Loops: `page_size`, and a try's `limit`, may be 1 to {count}.
MAX_PAGE_SIZE = 1_000
#: Loops: `batch_size` may be up to {count}.
MAX_BATCH_SIZE = 1_000
#: Loops: `concurrency` may be 1 to {count}.
MAX_CONCURRENCY = 64
#: Loops: `lanes` may be 1 to {count}.
MAX_LANES = 64
#: Runs: A run may have {count} steps.
MAX_STEPS = 500
#: Runs: Up to {count} runs in succession may each be started by the one before.
MAX_CHAIN = 20
#: Runs: A run's record lists its first {count} failed rows. `eachturn failures --csv` lists them all.
MAX_FAILURES_LISTED = 100
#: Runs: A run keeps {count} counts by name, and sums the rest under one.
MAX_COUNTS = 50
# The name under which counts are summed once there are too many names.
OTHER_COUNTS = "(other names)"
#: Runs: A run keeps {count} warnings.
MAX_WARNINGS = 20
#: Operating: An event may name {count} `rows` or `codes`.
MAX_CHOSEN = 25
#: Operating: `find` and `unsettled` list up to {count} entries.
MAX_FOUND = 1_000

# A run holds at most two lists of failures and one of each other value, which fits DynamoDB's 400 KB.

#: Runs: A run's parameters may take {count} bytes of JSON.
DATA_BYTES = 32_000
#: Loops: A position may take {count} bytes.
POSITION_BYTES = 16_000
#: Loops: A cursor may take {count} bytes.
CURSOR_BYTES = 16_000
#: Loops: A cursor of `table_rows` may take {count} bytes, which is room for DynamoDB's longest primary key.
TABLE_CURSOR_BYTES = 80_000
#: Runs: Of a handler's result that is longer than {count} bytes, only the first 1,000 are kept, with a warning.
RESULT_BYTES = 16_000
#: Calls: The result of a `with_idempotency` block may take {count} bytes.
MARK_RESULT_BYTES = 300_000
#: Runs: A run's steps may take {count} bytes to store.
STEPS_BYTES = 100_000
#: Runs: The failed rows that a run's record lists may take {count} bytes.
FAILURES_BYTES = 70_000
#: Runs: A turn's error message is cut to {count} bytes.
ERROR_BYTES = 1_500
#: Runs: A row's error message is cut to {count} bytes.
MESSAGE_BYTES = 400
#: Runs: The name of a step or a count may take {count} bytes.
NAME_BYTES = 100
#: Loops: A batch takes no further item once its ids and `find_by` digests take {count} bytes, as one entry lists them.
BATCH_KEYS_BYTES = 100_000
#: Email: An email may have {count} recipients, which is SES's limit.
MAX_RECIPIENTS = 50
#: Email: An email may take {count} bytes (25 MB) before encoding. SES takes 40 MB after it.
MAX_EMAIL_BYTES = 25 * 2**20

#: The journal: The journal keeps {count} bytes of a row and its reads, and digests past that.
JOURNAL_ROW_BYTES = 100_000
#: The journal: The journal keeps {count} bytes of a batch and its reads.
JOURNAL_BATCH_BYTES = 5_000_000
#: The journal: The journal keeps {count} bytes of what the handler reads outside its loops.
JOURNAL_HANDLER_BYTES = 10_000_000
#: Runs: A run stops when it has left {count} rows in succession unfinished.
MAX_UNFINISHED = 5

FORMAT = 2
