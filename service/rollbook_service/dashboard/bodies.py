"""The body of an HTTP request, in bounded memory."""

from starlette.requests import Request


async def read_body(request: Request, most_bytes: int) -> bytes | None:
    """None if it is larger than `most_bytes`."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            return None
    return bytes(body)
