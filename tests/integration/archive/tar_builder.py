"""Tar members with full control of each header field, including values that `tarfile` rejects."""

USTAR_MAGIC = b"ustar\x0000"
GNU_MAGIC = b"ustar  \0"
END_OF_ARCHIVE = bytes(1024)


def build_member(
    name,
    entry_type=b"0",
    data=b"",
    *,
    mode=0o644,
    uid=0,
    gid=0,
    size=None,
    mtime=1_700_000_000,
    link="",
    magic=USTAR_MAGIC,
    device=(0, 0),
    prefix=b"",
    trailer=b"",
    is_checksum_signed=False,
):
    """Return a header followed by the padded `data`. A number given as bytes is used verbatim."""
    fields = [
        (name, 100),
        (mode, 8),
        (uid, 8),
        (gid, 8),
        (len(data) if size is None else size, 12),
        (mtime, 12),
        (b" " * 8, 8),
        (entry_type, 1),
        (link, 100),
        (magic, 72),
        (device[0], 8),
        (device[1], 8),
        (prefix, 163),
        (trailer, 4),
    ]
    header = b"".join(_encode_field(value, width) for value, width in fields)
    checksum = sum(memoryview(header).cast("b" if is_checksum_signed else "B"))
    return header[:148] + b"%06o\0 " % checksum + header[156:] + pad_to_block(data)


def build_pax_header(records, entry_type=b"x", name="PaxHeader"):
    """Return an extension header with `records`, which is a dict or a list of pairs."""
    data = b""
    for key, value in records.items() if isinstance(records, dict) else records:
        body = f" {key}={value}\n".encode(errors="surrogateescape")
        length = len(body) + len(str(len(body) + len(str(len(body)))))
        data += b"%d%s" % (length, body)
    return build_member(name, entry_type, data)


def pad_to_block(data):
    """Return `data` padded with NUL bytes to a multiple of 512 bytes."""
    return data + bytes(-len(data) % 512)


def _encode_field(value, width):
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    if isinstance(value, bytes):
        assert len(value) <= width
        return value.ljust(width, b"\0")
    if 0 <= value < 8 ** (width - 1):
        return b"%0*o\0" % (width - 1, value)
    return (value % 256**width | 0x80 << 8 * (width - 1)).to_bytes(width)  # GNU's base 256
