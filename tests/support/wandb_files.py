"""Reads an offline wandb run: a 7-byte header, then LevelDB log blocks of protobuf records."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER = 32768, 7
_WHOLE, _LAST = 1, 4


def records(path):
    data, offset, parts = path.read_bytes(), _HEADER, b""
    while offset + _HEADER <= len(data):
        if (left := _BLOCK - offset % _BLOCK) < _HEADER:
            offset += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, offset)
        parts += data[offset + _HEADER : offset + _HEADER + size]
        offset += _HEADER + size
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(parts)
            parts = b""


def history(path):
    """Each logged row, with nested values put together again."""
    rows = []
    for record in records(path):
        if record.HasField("history"):
            rows.append({})
            for item in record.history.item:
                *parents, key = item.nested_key or [item.key]
                place = rows[-1]
                for parent in parents:
                    place = place.setdefault(parent, {})
                place[key] = json.loads(item.value_json)
    return rows
