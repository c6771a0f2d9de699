"""Appends each msgpack record that the daemon decodes to $DECODE_TRACE. Loaded through PYTHONPATH.

A line has the input and the decoded object encoded again, both in hexadecimal. A stored field that
no attribute receives is missing from the second.
"""

import os

import msgspec

Decoder = msgspec.msgpack.Decoder


class TracingDecoder:
    def __init__(self, *arguments, **options):
        self._decoder = Decoder(*arguments, **options)

    def decode(self, data):
        record = self._decoder.decode(data)
        with open(os.environ["DECODE_TRACE"], "a") as trace:
            trace.write(f"{data.hex()} {msgspec.msgpack.encode(record).hex()}\n")
        return record


msgspec.msgpack.Decoder = TracingDecoder
