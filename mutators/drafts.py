"""A task from a description in words: a template, and the prompt and reply for a model's draft."""

import re

from mutators.edits import Unusable
from mutators.prompts import Messages, render
from mutators.replies import normalise
from mutators.reply_parts import split_thought, take_apart

_DTYPES = {"bfloat16": r"bf16|bfloat16", "float16": r"fp16|f16|float16|half", "float64": r"fp64|f64|float64|double"}
_TEMPLATE = """\
import torch
from torch import nn

INSTRUCTIONS = {words!r}

rows = 1024
width = {width}


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width, dtype=torch.{dtype}))

    def forward(self, x):
        raise NotImplementedError("write the operator here, in plain PyTorch")


def get_inputs():
    return [torch.randn(rows, width, dtype=torch.{dtype})]


def get_init_inputs():
    return [width]
"""


def template(words: str) -> str:
    """With the dtype and the first large number that the words give."""
    dtype = next((name for name, form in _DTYPES.items() if re.search(rf"\b({form})\b", words, re.I)), "float32")
    width = re.search(r"\b[1-9]\d{1,6}\b", words)
    return _TEMPLATE.format(words=words, width=width[0] if width else 1024, dtype=dtype)


def draft_prompt(words: str) -> Messages:
    return [{"role": "user", "content": render("draft", words=words, form=template(words))}]


def read_draft(reply: str) -> str:
    """The last block that defines `Model`, or else all of the answer."""
    answer = split_thought(normalise(reply))[1]
    try:
        blocks = [block.text for block in take_apart(answer).blocks if "class Model" in block.text]
    except Unusable:
        blocks = []
    return (blocks or [answer])[-1].strip("\n") + "\n"
