"""Small archives, built in memory."""

import io
import struct
import tarfile
import zipfile
import zlib

WHEN = 1_600_000_000


def entry(name, kind=tarfile.REGTYPE, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mtime = kind, len(content), WHEN
    for field, value in fields.items():
        setattr(info, field, value)
    return info, io.BytesIO(content)


def symlink(name, target):
    return entry(name, tarfile.SYMTYPE, linkname=target)


def hardlink(name, target):
    return entry(name, tarfile.LNKTYPE, linkname=target)


def tar(*entries, files=None, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=format, encoding="utf-8") as archive:
        for pair in [*entries, *(entry(name, content=content) for name, content in (files or {}).items())]:
            archive.addfile(*pair)
    return out.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED, mode=0o644, system=3):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            info = zipfile.ZipInfo(name, (2020, 9, 13, 12, 26, 40))
            info.create_system, info.external_attr = system, mode << 16
            archive.writestr(info, content, method)
        archive.comment = b"a comment"
    return out.getvalue()


def zip_of_raw_names(files, system=0):
    """Its names are the given bytes, with no mark of their encoding. System 0 is DOS or Windows, and 3 Unix."""
    stand_ins = {f"{number}".ljust(len(name), "~"): name for number, name in enumerate(files)}
    data = zipped({stand_in: files[name] for stand_in, name in stand_ins.items()}, zipfile.ZIP_STORED, system=system)
    for stand_in, name in stand_ins.items():
        data = data.replace(stand_in.encode(), name)
    return data


def deflate64_zip(start, repeats):
    """A stored block of 32,769 to 49,152 bytes, then a block of fixed codes that copies it ``repeats`` times."""
    size, content = len(start), start * (1 + repeats)
    copy = "11000101" + f"{size - 3:016b}"[::-1] + "11110" + f"{size - 32769:014b}"[::-1]  # codes 285 and 30
    bits = "110" + copy * repeats + "0000000"
    packed = (
        struct.pack("<BHH", 0, size, size ^ 0xFFFF) + start + int(bits[::-1], 2).to_bytes(-(-len(bits) // 8), "little")
    )
    data = bytearray(zipped({"f": packed}, zipfile.ZIP_STORED))
    for method_at in (8, data.rindex(b"PK\1\2") + 10):
        data[method_at] = 9
        struct.pack_into("<I", data, method_at + 6, zlib.crc32(content))
        struct.pack_into("<I", data, method_at + 14, len(content))
    return bytes(data)


def with_checksum(header):
    header = header[:148] + b" " * 8 + header[156:]
    return header[:148] + b"%06o\0 " % sum(header) + header[156:]


def gnu_sparse(regions, size):
    content = b"x" * sum(length for _, length in regions)
    data = tar(entry("f", tarfile.GNUTYPE_SPARSE, content), format=tarfile.GNU_FORMAT)
    fields = b"".join(b"%011o\0%011o\0" % region for region in regions).ljust(97, b"\0") + b"%011o\0" % size
    return with_checksum(data[:386] + fields + data[495:512]) + data[512:]


def pax_sparse(regions, size):
    lines = b"%d\n" % len(regions) + b"".join(b"%d\n%d\n" % region for region in regions)
    content = lines.ljust(512, b"\0") + b"x" * sum(length for _, length in regions)
    fields = {"major": "1", "minor": "0", "name": "f", "realsize": str(size)}
    return tar(entry("stand-in", content=content, pax_headers={f"GNU.sparse.{k}": v for k, v in fields.items()}))
