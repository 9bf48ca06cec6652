"""A command's output, truncated to its head and tail in bounded memory."""

MAX_LINES = 2000
MAX_BYTES = 50 * 1024
# The limits of the head and the tail reserve capacity for the notes that are added.
MAX_END_LINES = MAX_LINES // 2 - 5
MAX_END_BYTES = MAX_BYTES // 2 - 512


class OutputBuffer:
    def __init__(self) -> None:
        self._head = self._tail = b""
        self._byte_count = self._line_count = 0

    def add_chunk(self, chunk: bytes) -> None:
        self._head += chunk[: MAX_BYTES - len(self._head)]
        self._tail = (self._tail + chunk)[-MAX_END_BYTES:]
        self._byte_count += len(chunk)
        self._line_count += chunk.count(b"\n")

    def get_text(self) -> str:
        if self._byte_count <= MAX_BYTES and self._line_count <= MAX_LINES:
            return self._head.decode(errors="replace")
        head = b"".join(self._head[:MAX_END_BYTES].splitlines(keepends=True)[:MAX_END_LINES])
        tail = b"".join(self._tail.splitlines(keepends=True)[-MAX_END_LINES:])
        omitted_count = self._byte_count - len(head) - len(tail)
        remedy = 'To see them, send the output to a file under "$TMPDIR" and read it with grep, head or tail.'
        note = f"\n[{omitted_count:,} of {self._byte_count:,} bytes are omitted here. {remedy}]\n"
        return (head.removesuffix(b"\n") + note.encode() + tail).decode(errors="replace")
