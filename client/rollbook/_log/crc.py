"""The CRC-32 of frames and parts. zlib-ng gives the same four times as fast, and the client alone does without it."""

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

__all__ = ["crc32"]
