"""Looks into a model, and edits a file."""

import json

from flax import nnx


def weights(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngState)))


def with_header(path, change):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
