def parse(text):
    """Read a list such as "[1, 2, 3]"."""
    inside = text.strip().removeprefix("[").removesuffix("]").strip()
    return [int(item) for item in inside.split(",")] if inside else []
