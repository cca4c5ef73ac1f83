"""The last bytes of a store's file. They name its format's version, the same way in every one."""

import struct

import xxhash

VERSION = 2

MAGIC = b"snugsnap"
FIELDS = struct.Struct("<QQ8s")  # the length of what it covers, the version and the magic
SIZE_BYTES = FIELDS.size + 8  # and a checksum of what it covers and those fields


def make(covered: bytes, version: int = VERSION) -> bytes:
    """The trailer that follows these bytes."""
    fields = FIELDS.pack(len(covered), version, MAGIC)
    return fields + xxhash.xxh3_64_digest(covered + fields)
