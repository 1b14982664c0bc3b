"""Load a chat model with transformers."""

import os
from dataclasses import dataclass
from typing import Any

import transformers
from accelerate import PartialState
from huggingface_hub import constants as hub

from device_agents.languages import one_line
from device_agents.records import InputError


@dataclass(frozen=True)
class ChatModel:
    model: Any
    tokenizer: Any

    @classmethod
    def load(cls, name: str) -> "ChatModel":
        """From a folder, with any adapter in it, or by its name on the Hugging Face Hub. Its own code is never run."""
        # TRL reports each trainer's start. The hub's client read the variable when it was imported.
        os.environ["HF_HUB_DISABLE_TELEMETRY"], hub.HF_HUB_DISABLE_TELEMETRY = "1", True
        transformers.logging.disable_progress_bar()
        device = PartialState().device.type
        placing = {"dtype": "float32"} if device == "cpu" else {"device_map": device if device == "mps" else "auto"}
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, **placing)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", trust_remote_code=False)
        except Exception as error:  # each file format, and the hub, has exceptions of its own
            raise InputError(f"the model {name} cannot be loaded: {one_line(str(error), 400)}") from None
        if not tokenizer.chat_template:
            raise InputError(f"the model {name} has no chat template; choose one that is tuned for instructions")
        return cls(model, tokenizer)

    def has_room(self, messages: list[dict[str, str]], reply_tokens: int) -> bool:
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        return context is None or self.tokens(messages)["input_ids"].shape[1] + reply_tokens <= context

    def tokens(self, messages: list[dict[str, str]]) -> Any:
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
