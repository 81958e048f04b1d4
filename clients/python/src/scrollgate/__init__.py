"""Keep a verified copy of a scrollgate feed, follow its changes, verify hints, and send changes.

Start with `Client` or `Producer`, or with `AsyncClient` or `AsyncProducer` under asyncio.
"""

from ._asyncio import AsyncClient, AsyncProducer, AsyncReplica
from ._blocking import Client, Producer, Replica
from ._changes import Change, Outcomes, Rejection
from ._checksum import Tally, digest
from ._errors import (
    ApiError,
    ChecksumMismatchError,
    ConnectionFailedError,
    CursorExpiredError,
    FeedLoadingError,
    InvalidChangeError,
    InvalidHintError,
    InvalidRequestError,
    NotFoundError,
    OutcomeUnknownError,
    ProtocolError,
    RateLimitedError,
    RejectedError,
    ScrollgateError,
    UnauthorizedError,
    UnavailableError,
)
from ._hints import Hint, verify_hint
from ._lines import Checkpoint, Delete, Line, Upsert
from ._listings import FeedInfo, TenantInfo
from ._memory_store import MemoryStore
from ._sqlite_store import SQLiteStore
from ._store import AsyncStore, AsyncTransaction, Row, Store, Transaction
from ._version import __version__

__all__ = [
    "ApiError",
    "AsyncClient",
    "AsyncProducer",
    "AsyncReplica",
    "AsyncStore",
    "AsyncTransaction",
    "Change",
    "Checkpoint",
    "ChecksumMismatchError",
    "Client",
    "ConnectionFailedError",
    "CursorExpiredError",
    "Delete",
    "FeedInfo",
    "FeedLoadingError",
    "Hint",
    "InvalidChangeError",
    "InvalidHintError",
    "InvalidRequestError",
    "Line",
    "MemoryStore",
    "NotFoundError",
    "OutcomeUnknownError",
    "Outcomes",
    "Producer",
    "ProtocolError",
    "RateLimitedError",
    "RejectedError",
    "Rejection",
    "Replica",
    "Row",
    "SQLiteStore",
    "ScrollgateError",
    "Store",
    "Tally",
    "TenantInfo",
    "Transaction",
    "UnauthorizedError",
    "UnavailableError",
    "Upsert",
    "__version__",
    "digest",
    "verify_hint",
]
