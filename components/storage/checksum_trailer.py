"""The checksum trailer that identifies files written by this program.

The trailer is stored in a field that the file format ignores, so it survives copying and adds no metadata. It covers
the file's length, its first and last `HASHED_END_BYTES` bytes, its `Purpose` and, for a PNG, its name (a frame copied
to another number belongs to the user). A modification confined to the middle of a larger file that preserves its
length is not detected.
"""

import hashlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Literal, get_args

from .errors import AnyPath

Purpose = Literal["result", "key frame", "debug sheet", "input frame"]  # hashed into stored checksums: do not rename

HASHED_END_BYTES = 2**18  # hashing a multi-gigabyte video completely would be too slow
TRAILER_TEXT_PREFIX = b"Made by VideoControlNet "
TRAILER_CHECKSUM_DIGITS = 16  # hexadecimal
PNG_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"


def has_valid_trailer(path: AnyPath) -> bool:
    return read_trailer_purpose(path) is not None


def read_trailer_purpose(path: AnyPath) -> Purpose | None:
    """Return the purpose that the file was written with, or None if its trailer is missing or does not match."""
    path = Path(path)
    if path.suffix.lower() not in TRAILER_FORMATS or not path.is_file():
        return None
    _, encode_trailer = TRAILER_FORMATS[path.suffix.lower()]
    length = max(path.stat().st_size - len(encode_trailer(TRAILER_TEXT_PREFIX + b"0" * TRAILER_CHECKSUM_DIGITS)), 0)
    with path.open("rb") as file:
        digest, trailer = _hash_file_ends(file, length), file.read()
    purposes = {encode_trailer(_compute_trailer_text(digest, path, name)): name for name in get_args(Purpose)}
    return purposes.get(trailer)


def append_trailer_and_sync(path: Path, purpose: Purpose) -> None:
    needs_trailer = path.suffix.lower() in TRAILER_FORMATS and not has_valid_trailer(path)
    with path.open("rb+") as file:
        if needs_trailer:
            terminator, encode_trailer = TRAILER_FORMATS[path.suffix.lower()]
            length = file.seek(max(path.stat().st_size - len(terminator), 0))
            if file.read() == terminator:
                text = _compute_trailer_text(_hash_file_ends(file, length), path, purpose)
                file.seek(length)
                file.write(encode_trailer(text))
                file.flush()
        os.fsync(file.fileno())  # otherwise a power failure after the rename could leave a truncated file


def encode_png_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)


def _hash_file_ends(file: BinaryIO, length: int) -> bytes:
    """Hash `length` and both ends of the first `length` bytes. Leaves the file position at `length`."""
    digest = hashlib.sha256(str(length).encode())
    for start in (0, max(length - HASHED_END_BYTES, 0)):
        file.seek(start)
        digest.update(file.read(min(length, HASHED_END_BYTES)))
    return digest.digest()


def _compute_trailer_text(digest: bytes, path: Path, purpose: Purpose) -> bytes:
    name = path.name.lower() if path.suffix.lower() == ".png" else ""
    checksum = hashlib.sha256(digest + os.fsencode(name) + purpose.encode()).hexdigest()[:TRAILER_CHECKSUM_DIGITS]
    return TRAILER_TEXT_PREFIX + checksum.encode()


def _encode_json_trailer(text: bytes) -> bytes:
    """Encode the checksum's bits as spaces and tabs: JSON has no comments, and some parsers reject unknown keys."""
    return f"{int(text.removeprefix(TRAILER_TEXT_PREFIX), 16):064b}\n".replace("0", " ").replace("1", "\t").encode()


# File extension -> (the format's terminator, a function from the trailer text to the bytes that replace it).
TRAILER_FORMATS: dict[str, tuple[bytes, Callable[[bytes], bytes]]] = {
    ".png": (PNG_END_CHUNK, lambda text: encode_png_chunk(b"tEXt", b"Software\0" + text) + PNG_END_CHUNK),
    ".gif": (b";", lambda text: b"!\xfe%c%b\0;" % (len(text), text)),  # comment extension
    ".json": (b"", _encode_json_trailer),
    ".py": (b"", lambda text: b"\n# %b\n" % text),
    ".md": (b"", lambda text: b"\n<!-- %b -->\n" % text),
    **dict.fromkeys((".mp4", ".m4v", ".mov"), (b"", lambda text: (len(text) + 8).to_bytes(4) + b"free" + text)),  # box
    **dict.fromkeys((".mkv", ".webm"), (b"", lambda text: b"\xec%c%b" % (0x80 | len(text), text))),  # EBML Void element
}
