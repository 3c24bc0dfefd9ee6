"""Fixed-size records, declared with construct and decoded to attrs classes.

construct interprets a declaration at some 50 us a record, ten times the cost of a whole cache
hit. `Layout` reads the declaration once and derives a `struct` codec from it.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import attrs
import construct

Record = TypeVar("Record")

_UNSIGNED = {1: "B", 2: "H", 4: "I", 8: "Q"}


class _Field(NamedTuple):
    name: str
    word: int  # which value of the struct format holds it
    shift: int
    mask: int  # 0 for a field that is the whole value
    decode: Callable[[Any], Any] | None
    encode: Callable[[Any], Any] | None


def converted(subcon: Any, decode: Callable[[Any], Any], encode: Callable[[Any], Any]) -> Any:
    """Declare a field whose Python value is `decode(raw)`."""
    adapter = construct.ExprAdapter(
        subcon, lambda raw, _: decode(raw), lambda value, _: encode(value)
    )
    adapter.conversions = decode, encode
    return adapter


def bits(*fields: Any) -> Any:
    """Declare big-endian bit fields that together fill 1, 2, 4 or 8 bytes."""
    group = construct.BitStruct(*fields)
    group.bit_fields = fields
    return f"bits_{next(field.name for field in fields if field.name)}" / group


def _unwrap(member: Any) -> tuple[Any, Any, Any]:
    inner = member.subcon
    if isinstance(inner, construct.ExprAdapter):
        return (inner.subcon, *inner.conversions)
    return inner, None, None


class Layout(Generic[Record]):
    """The codec of one record class. Unnamed members are padding."""

    def __init__(self, record: type[Record], *members: Any) -> None:
        self.record = record
        self.declaration = construct.Struct(*members)
        self.size: int = self.declaration.sizeof()
        self._fields: list[_Field] = []
        self._words = 0
        codes = [self._add(member) for member in members]
        # Host-order members carry their own prefix; a record never mixes the two orders.
        (order,) = {code[0] for code in codes if code[0] in "<>="} or {">"}
        self._struct = struct.Struct(order + "".join(code.lstrip("<>=") for code in codes))
        names = [field.name for field in attrs.fields(record)]  # type: ignore[arg-type]
        self._fields.sort(key=lambda field: names.index(field.name))
        # Most fields are a whole word as it is, and `decode` spends no Python on those.
        numbered = list(enumerate(self._fields))
        self._pick = operator.itemgetter(*(field.word for field in self._fields), 0)
        self._bit_fields = [(index, each.shift, each.mask) for index, each in numbered if each.mask]
        self._converted = [(index, each.decode) for index, each in numbered if each.decode]
        # `encode` takes each word from its first field, and then adds the others.
        firsts = {field.word: field.name for field in reversed(self._fields)}
        self._take = operator.attrgetter(
            *(firsts[word] for word in range(self._words)), "__class__"
        )
        self._shared_words = sorted({field.word for field in self._fields if field.mask})
        self._to_encode = [field for field in self._fields if field.mask or field.encode]

    def _add(self, member: Any) -> str:
        if member.name is None:
            return f"{member.sizeof()}x"
        word = self._words
        self._words += 1
        inner, decode, encode = _unwrap(member)
        if hasattr(inner, "bit_fields"):
            self._add_bits(word, inner.bit_fields)
            return ">" + _UNSIGNED[inner.sizeof()]
        self._fields.append(_Field(member.name, word, 0, 0, decode, encode))
        if isinstance(inner, construct.FormatField):
            return "B" if inner.length == 1 else str(inner.fmtstr)
        return f"{inner.sizeof()}s"

    def _add_bits(self, word: int, members: tuple[Any, ...]) -> None:
        shift = sum(member.sizeof() for member in members)
        for member in members:
            width = member.sizeof()
            shift -= width
            if member.name is not None:
                decode = bool if member.subcon is construct.Flag else None
                self._fields.append(_Field(member.name, word, shift, 2**width - 1, decode, None))

    def decode(self, data: bytes, offset: int = 0) -> Record:
        """Raises ValueError if `data` is too short."""
        try:
            words = self._struct.unpack_from(data, offset)
        except struct.error:
            raise ValueError(f"{self.record.__name__} needs {self.size} bytes") from None
        *values, _ = self._pick(words)  # one more, since a lone item would not come as a tuple
        for index, shift, mask in self._bit_fields:
            values[index] = values[index] >> shift & mask
        for index, decode in self._converted:
            values[index] = decode(values[index])
        return self.record(*values)

    def encode(self, record: Record) -> bytes:
        """Raises ValueError if a value does not fit its field. Short bytes are NUL-padded."""
        *words, _ = self._take(record)
        for word in self._shared_words:
            words[word] = 0
        for name, word, shift, mask, _, encode in self._to_encode:
            value = getattr(record, name)
            if encode:
                words[word] = encode(value)
            elif isinstance(value, int) and 0 <= value <= mask:
                words[word] |= value << shift
            else:
                raise ValueError(f"{name} must be from 0 to {mask}, not {value!r}")
        try:
            return self._struct.pack(*words)
        except struct.error as error:
            raise ValueError(f"a field of {record!r} does not fit: {error}") from None
