"""The interface between a replica and the database that holds its rows and its cursor."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from typing import Protocol, TypeAlias

Row: TypeAlias = tuple[str, str, str]
"""An object's collection, its id, and its JSON text."""


class Transaction(Protocol):
    """A transaction on one replica's rows and cursor. It sees its own writes, and nobody else does before `commit`."""

    @property
    def cursor(self) -> str:
        """The saved cursor, or an empty string if there is none."""

    def scan(self) -> Iterable[Row]:
        """Yields every row, in any order."""

    def get(self, collection: str, ids: Sequence[str], /) -> Mapping[str, str]:
        """Returns the text of each of the ids that exists."""

    def write(self, collection: str, rows: Mapping[str, str | None], /) -> None:
        """Stores the text of each id, or deletes its row if the text is `None`."""

    def clear(self, collection: str | None, /) -> None:
        """Deletes the rows of one collection, or of all collections."""

    def commit(self, cursor: str, /) -> None:
        """Saves the cursor, and commits it together with the rows."""

    def rollback(self) -> None:
        """Discards the transaction. It is also called after a `commit` that failed."""


class Store(Protocol):
    """Holds the rows and cursors of replicas. `AsyncClient` runs each transaction on a thread of its own."""

    def begin(self, name: str, /) -> Transaction:
        """Starts a transaction for the replica with this name. Waits while another one is open for that name."""


class AsyncTransaction(Protocol):
    """The same as `Transaction`, for an asyncio database driver."""

    @property
    def cursor(self) -> str: ...

    def scan(self) -> AsyncIterable[Row]: ...

    async def get(self, collection: str, ids: Sequence[str], /) -> Mapping[str, str]: ...

    async def write(self, collection: str, rows: Mapping[str, str | None], /) -> None: ...

    async def clear(self, collection: str | None, /) -> None: ...

    async def commit(self, cursor: str, /) -> None: ...

    async def rollback(self) -> None: ...


class AsyncStore(Protocol):
    """The same as `Store`, for an asyncio database driver."""

    async def begin(self, name: str, /) -> AsyncTransaction: ...


class ReadableStore(ABC):
    """A store whose committed rows `Replica.objects` can read, even while a transaction is open."""

    @abstractmethod
    def collections(self, name: str) -> Iterable[str]:
        """Returns the collections that have rows."""

    @abstractmethod
    def lookup(self, name: str, collection: str, object_id: str) -> str | None:
        """Returns an object's text, if it exists."""

    @abstractmethod
    def rows(self, name: str, collection: str) -> Iterable[tuple[str, str]]:
        """Yields the id and the text of each object, all from the same commit."""

    @abstractmethod
    def count(self, name: str, collection: str) -> int:
        """Returns the number of objects."""
