"""Periods and sizes that more than one module depends on. docs/reference.md lists them for users."""

DAY = 86_400

# Seconds.
STATE_FLUSH_INTERVAL = 5
# How often a turn looks for a pause or a cancel.
HALT_CHECK_INTERVAL = 1
STATE_TTL = 30 * DAY
CANCELLATION_PERIOD = 3 * DAY
RUN_LIFETIME = 90 * DAY
MAX_DELAY = STATE_TTL - DAY
MAX_TIMEOUT = 3_600
HOLD_INTERVAL = 900

KEEP_DAYS = 400
# A run can be retried for 90 days, and its log entries live a week longer.
MIN_KEEP_RUNS_DAYS = 97
PAGE_SIZE = 200
MAX_PAGE_SIZE = 1_000
MAX_BATCH_SIZE = 1_000
MAX_CONCURRENCY = 64
MAX_LANES = 64
MAX_STEPS = 500
# How many runs in succession may each be started by the one before.
MAX_CHAIN = 20
MAX_FAILURES_LISTED = 100
MAX_COUNTS = 50
# The name under which counts are summed once there are too many names.
OTHER_COUNTS = "(other names)"
MAX_WARNINGS = 20
# Rows or codes in one event, and findings in one answer.
MAX_CHOSEN = 25
MAX_FOUND = 1_000

# Bytes. A run holds at most two lists of failures and one of each other value, which fits DynamoDB's 400 KB.
DATA_BYTES = 32_000
POSITION_BYTES = 16_000
CURSOR_BYTES = 16_000
# A cursor of `table_rows` holds its row's keys, and must have room for the longest that DynamoDB allows.
TABLE_CURSOR_BYTES = 80_000
RESULT_BYTES = 16_000
# A result of `with_idempotency` has an item of the log to itself. It may be a whole row or a Stripe object.
MARK_RESULT_BYTES = 300_000
STEPS_BYTES = 100_000
FAILURES_BYTES = 70_000
ERROR_BYTES = 1_500
MESSAGE_BYTES = 400
NAME_BYTES = 100
# A batch takes no further item once its keys are this long, since its guard lists them in one log entry.
BATCH_KEYS_BYTES = 100_000
# SES takes no email for more addresses than this.
MAX_RECIPIENTS = 50
# Before encoding. SES takes 40 MB after it.
MAX_EMAIL_BYTES = 25 * 2**20

# What the journal keeps of a row and its reads, and of the handler's reads. Past that it keeps their digests.
JOURNAL_ROW_BYTES = 100_000
JOURNAL_BATCH_BYTES = 5_000_000
JOURNAL_HANDLER_BYTES = 10_000_000
# A run stops when it has left this many rows in succession unfinished.
MAX_UNFINISHED = 5

FORMAT = 2
