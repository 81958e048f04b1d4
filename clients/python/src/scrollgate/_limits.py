"""The size, count and time limits of this package. Times are in seconds."""

KIB = 1024
MIB = 1024 * KIB

# The server's limits on one change.
OBJECT_BYTES = MIB
META_BYTES = 4 * KIB
NESTING = 100

# The server commits a tenant's changes atomically if their request is within these limits.
BATCH_CHANGES = 1_000
BATCH_BYTES = MIB
# How long a change waits for others to join its batch.
FLUSH_AFTER = 1.0

# A line is longer than its object, and escaping can triple the object's size.
LINE_BYTES = 8 * MIB
# The largest response that is read whole, such as a page of tenants.
DOCUMENT_BYTES = 32 * MIB
PAGE_ITEMS = 10_000

# The changes that a replica collects before it writes them to its store.
STORE_BATCH_ROWS = 1_000
STORE_BATCH_BYTES = 4 * MIB
# The rebuilds that a replica starts without reaching a checkpoint.
REBUILDS = 3

# Three of the server's heartbeat intervals.
IDLE_TIMEOUT = 45.0
RETRY_FOR = 30.0
FIRST_DELAY = 0.1
MAX_DELAY = 15.0
MAX_RETRY_AFTER = 24 * 3600.0

REPORT_INTERVAL = 10.0
REPORT_TIMEOUT = 2.0
# The time for all the reports that are sent when a client is closed or the program exits.
LAST_REPORTS_TIMEOUT = 5.0
UNSENT_REPORTS = 10_000
