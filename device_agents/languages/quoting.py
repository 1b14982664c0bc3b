"""Put source code and other untrusted text into a prompt, so that it stays text and stays small."""

import re


def clip(text: str, limit: int) -> str:
    """At most about `limit` characters: the start and the end, with the gap marked. Safe to encode as UTF-8."""
    if len(text) > limit:
        head, tail = text[: limit * 2 // 3], text[-(limit // 3) :]
        text = f"{head}\n[{len(text) - len(head) - len(tail)} characters are not shown]\n{tail}"
    text = text.replace("\0", "")
    return text if text.isascii() else text.encode(errors="replace").decode()


def fence(text: str, limit: int, tag: str = "python") -> str:
    """A Markdown code block of the clipped text, which nothing inside can close."""
    text = clip(text, limit).strip("\n")
    marks = "`" * (1 + max(map(len, re.findall("```+", text)))) if "```" in text else "```"
    return f"{marks}{tag}\n{text}\n{marks}"


def one_line(text: str, limit: int = 300) -> str:
    """One printable line of at most `limit` characters, which can open no code block."""
    line = text[: limit * 8]
    if "  " in line or not line.isprintable():  # the space is the only white space that is printable
        line = " ".join(line.split())
        line = line if line.isprintable() else "".join(filter(str.isprintable, line))
    else:
        line = line.strip()
    if "```" in line or "~~~" in line:
        line = re.sub(r"([`~])\1{2,}", r"\1", line)
    return line if len(line) <= limit else line[: limit - 3] + "..."
