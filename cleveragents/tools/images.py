"""The images that every provider accepts."""

import re

SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}
# Anthropic's limits, which are the strictest: 5 MB once in base64, and 8,000 pixels a side.
MAX_IMAGE_BYTES = 5 * 2**20 * 3 // 4
MAX_SIDE_PIXELS = 8000


def detect_media_type(data: bytes) -> str | None:
    return next((name for name, signature in SIGNATURES.items() if re.match(signature, data, re.DOTALL)), None)


def get_rejection_reason(data: bytes) -> str | None:
    """Return why a provider would reject the image `data`, and so every later request of the conversation, or None."""
    if len(data) > MAX_IMAGE_BYTES:
        return f"is an image of {len(data) / 2**20:.1f} MiB, and models take {MAX_IMAGE_BYTES / 2**20} MiB at most"
    # In practice only full-page screenshots exceed this limit, and they are PNG.
    width, height = int.from_bytes(data[16:20]), int.from_bytes(data[20:24])
    if detect_media_type(data) == "image/png" and max(width, height) > MAX_SIDE_PIXELS:
        return f"is an image with a side of over {MAX_SIDE_PIXELS:,} pixels, which models do not take"
    return None
