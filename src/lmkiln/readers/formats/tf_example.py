"""TensorFlow's Example and SequenceExample messages, to and from dicts of features."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike, NDArray

# Each message's fields, numbered from 1, as in TensorFlow's example.proto and feature.proto. On the
# wire an Example is a SequenceExample without feature lists, so one message serves for both.
_MESSAGES = {
    "BytesList": ["repeated bytes value"],
    "FloatList": ["repeated float value"],
    "Int64List": ["repeated int64 value"],
    "Feature": [
        "oneof BytesList bytes_list",
        "oneof FloatList float_list",
        "oneof Int64List int64_list",
    ],
    "FeatureList": ["repeated Feature feature"],
    "Features": ["map Feature feature"],
    "FeatureLists": ["map FeatureList feature_list"],
    "Example": ["optional Features features", "optional FeatureLists feature_lists"],
}
_DTYPES = {"float_list": np.float32, "int64_list": np.int64}
_LONGEST_LAYOUT = 2**14  # Bytes. It also bounds how many are kept.
_CONTINUED = bytes(range(0x80, 0x100))  # Every byte of a varint but its last.
_FOREIGN = "it is not a tf.train.Example or SequenceExample."

Row = dict[str, Any]


class ExampleDecoder:
    """Decodes the payloads of one file. Most corpora have one feature, which has a fast path.

    Payloads of one length and the same lone feature differ only in their tail, which holds the
    values. So once protobuf has parsed one, the next needs only its head compared.
    """

    def __init__(self, fields: Collection[str] | None) -> None:
        self._fields = fields
        self._layouts: dict[int, tuple[bytes, str, bool]] = {}  # Length: head, name, is it bytes.
        self._text: str | None = None  # The one wanted feature, once it was bytes among others.

    def decode(self, payloads: list[bytes]) -> list[Row | str]:
        """For each payload its features, or the reason why it has none."""
        if self._text:
            with suppress(DecodeError, ValueError):  # Some payload is of another kind.
                return self._texts(payloads, self._text)
        rows: list[Row | str] = []
        packed = []  # The ids that are left to decode together: index, name and varints.
        for payload in payloads:
            layout = self._layouts.get(len(payload))
            if layout and payload.startswith(layout[0]):
                head, name, is_bytes = layout
                tail = payload[len(head) :]
                if not is_bytes:
                    packed.append((len(rows), name, tail))
                rows.append({name: tail})
            else:
                rows.append(self._parse(payload))
        if packed:
            arrays = _short_varints([tail for _, _, tail in packed])
            for at, (index, name, _) in enumerate(packed):
                rows[index] = {name: arrays[at]} if arrays else self._parse(payloads[index])
        return rows

    def _texts(self, payloads: list[bytes], name: str) -> list[Row | str]:
        """Each of protobuf's attributes costs as much as parsing, so this reads the fewest."""
        parse = _Example.FromString
        lists = [parse(payload).features.feature[name].bytes_list.value[:] for payload in payloads]
        return [{name: text} for (text,) in lists]

    def _parse(self, payload: bytes) -> Row | str:
        try:
            example = _Example.FromString(payload)
        except DecodeError:
            return _FOREIGN
        context, row = example.features.feature, {}
        for name in _names(example) if self._fields is None else self._fields:
            if name in context:  # It hides a feature list of the same name.
                row[name] = _values(context[name])
            elif name in (lists := example.feature_lists.feature_list):
                row[name] = _joined(lists[name].feature)
                if row[name] is None:
                    return f'the steps of its feature list "{name}" differ in type.'
        if (self._fields is None or not row) and _is_foreign(example):
            return _FOREIGN
        lone = len(context) == len(row) == 1 and not example.HasField("feature_lists")
        if lone and len(payload) < _LONGEST_LAYOUT and len(payload) not in self._layouts:
            ((name, value),) = row.items()
            self._learn(example, name, value)
        if len(context) > 1 == len(row) == len(self._fields or ()):
            ((name, value),) = row.items()
            self._text = name if isinstance(value, bytes) else None
        return row

    def _learn(self, example: Any, name: str, value: Any) -> None:
        example.DiscardUnknownFields()  # They would be written after the values.
        if is_bytes := isinstance(value, bytes):
            tail = len(value)
        elif ids := example.features.feature[name].int64_list.SerializeToString():
            tail = len(ids[1:].lstrip(_CONTINUED)) - 1  # What follows the tag and the length.
        else:
            return
        whole = example.SerializeToString()
        self._layouts[len(whole)] = whole[: len(whole) - tail], name, is_bytes


def encode_example(row: Mapping[str, ArrayLike]) -> bytes:
    example = _Example(features={})
    for name, ids in row.items():
        example.features.feature[name].int64_list.value.extend(np.asarray(ids).tolist())
    payload: bytes = example.SerializeToString(deterministic=True)
    return payload


def _names(example: Any) -> list[str]:
    """Sorted, because the order of a protobuf map differs between processes."""
    return sorted([*example.features.feature, *example.feature_lists.feature_list])


def _values(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    if kind == "bytes_list":
        values = feature.bytes_list.value
        return values[0] if len(values) == 1 else values[:]
    return np.array(getattr(feature, kind).value, _DTYPES[kind]) if kind else []


def _joined(steps: Any) -> Any:
    """The values of all steps, or None if they differ in type."""
    kinds = {step.WhichOneof("kind") for step in steps} - {None}
    if len(kinds) != 1:
        return None if kinds else []
    (kind,) = kinds
    values = [value for step in steps for value in getattr(step, kind).value[:]]
    return values if kind == "bytes_list" else np.array(values, _DTYPES[kind])


def _short_varints(runs: list[bytes]) -> list[NDArray[np.int64]] | None:
    """Each run's varints, or None if one is cut or has over 4 bytes (is not in 0 to 2**28)."""
    data = b"".join([b"\0", *runs, b"\0\0\0"])  # Each varint follows a last byte, and has a word.
    is_last = np.frombuffer(data, np.uint8)[:-3] < 0x80
    ends = np.cumsum([0, *map(len, runs)])
    starts = np.flatnonzero(is_last[:-1])
    words = np.ndarray(len(data) - 4, "<u4", data, offset=1, strides=1).take(starts)
    stops = ~words & 0x80808080
    if not (is_last[ends].all() and stops.all()):
        return None
    words &= stops ^ (stops - 1)  # Clears the bytes after the first stop.
    words = words & 0x007F007F | words >> 1 & 0x3F803F80  # 7 bits a byte, to 14 bits a pair.
    ids = (words & 0x3FFF | words >> 16 << 14).astype(np.int64)
    return [ids[start:end] for start, end in pairwise(starts.searchsorted(ends).tolist())]


def _is_foreign(example: Any) -> bool:
    """Other messages parse too: as unknown fields, or with a nested field 1 (0x0A) for a name."""
    if names := _names(example):
        return all(name.startswith("\n") for name in names)
    return bool(example.ByteSize() > 4)  # Two empty fields take 4 bytes.


def _build_example() -> Any:
    """In a pool of its own, so that it cannot clash with TensorFlow's or another copy."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        _add_message(file.message_type, name, fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _add_message(messages: Any, name: str, fields: list[str]) -> Any:
    message = messages.add(name=name)
    for number, (label, kind, field_name) in enumerate(map(str.split, fields), 1):
        if label == "map":  # Short for a repeated entry of a key and a value.
            pair = ["optional string key", f"optional {kind} value"]
            label, kind = "repeated", field_name.title().replace("_", "") + "Entry"
            _add_message(message.nested_type, kind, pair).options.map_entry = True
        field = message.field.add(name=field_name, number=number)
        field.label = field.LABEL_REPEATED if label == "repeated" else field.LABEL_OPTIONAL
        if kind.islower():
            field.type = field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type, field.type_name = field.TYPE_MESSAGE, kind
        if label == "oneof":
            field.oneof_index = 0
            if not message.oneof_decl:
                message.oneof_decl.add(name="kind")
    return message


_Example = _build_example()
