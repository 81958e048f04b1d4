"""The read-only mapping behind `Replica.objects`."""

from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any, TypeAlias

import msgspec

from ._store import ReadableStore

Object: TypeAlias = dict[str, Any]


class Objects(Mapping[str, Object]):
    """The committed objects of one collection, by id. Each lookup parses the stored text into a new dict."""

    def __init__(self, store: ReadableStore, name: str, collection: str) -> None:
        self._store = store
        self._name = name
        self._collection = collection

    def __getitem__(self, object_id: str) -> Object:
        text = self._store.lookup(self._name, self._collection, object_id) if isinstance(object_id, str) else None
        if text is None:
            raise KeyError(object_id)
        return _parse(text)

    def __iter__(self) -> Iterator[str]:
        return (object_id for object_id, _ in self._store.rows(self._name, self._collection))

    def __len__(self) -> int:
        return self._store.count(self._name, self._collection)

    def __repr__(self) -> str:
        return f"<{len(self)} objects of {self._collection}>"

    # The default views look up each id separately, and would fail if another thread committed a delete meanwhile.
    def items(self) -> ItemsView[str, Object]:
        return _Items(self)

    def values(self) -> ValuesView[Object]:
        return _Values(self)

    def _snapshot(self) -> Iterator[tuple[str, Object]]:
        return ((object_id, _parse(text)) for object_id, text in self._store.rows(self._name, self._collection))


class _Items(ItemsView[str, Object]):
    _mapping: Objects

    def __iter__(self) -> Iterator[tuple[str, Object]]:
        return self._mapping._snapshot()


class _Values(ValuesView[Object]):
    _mapping: Objects

    def __iter__(self) -> Iterator[Object]:
        return (value for _, value in self._mapping._snapshot())


_parse = msgspec.json.Decoder(Object).decode
