"""Messages between the front end and the Engine's process: pickled tuples, each after its length.

To the Engine:    ("submit", [(its choices' keys, prompt ids)], settings), ("cancel", keys), ("stats",)
To the front end: ("ready", max_length, vocab_size, max_positions), ("unusable", why),
                  ("tokens", [(key, new ids, finish reason)]), ("failed", keys, status, why),
                  ("scores", [(key, [Score])]) ahead of the tokens that they belong to, ("stats", values)

They travel on a socket pair that only those two processes hold.
"""

import pickle
import struct
from collections.abc import Sequence
from typing import Any

# A token's log-probability, and then the highest ones in its place and their ids.
Score = tuple[float, tuple[Sequence[float], Sequence[int]]]
NO_ALTERNATIVES = ((), ())

_LENGTH = struct.Struct("<I")


def pack(*message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def unpack(received: bytearray) -> list[tuple[Any, ...]]:
    """Take the whole messages from the front of `received`."""
    messages = []
    while len(received) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
        if len(received) < end:
            break
        messages.append(pickle.loads(received[_LENGTH.size : end]))
        del received[:end]
    return messages
