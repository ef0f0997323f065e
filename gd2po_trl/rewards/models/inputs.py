"""How a prompt and its completion are put to a reward model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from gd2po_trl.common.messages import UserError, excerpt, suggest
from gd2po_trl.rewards.text import Completion, Prompt, completion_text, content_text, with_prefill_in_the_reply

INPUT_FORMATS = ("auto", "chat", "pair", "template", "trl")
_PLACEHOLDERS = ("prompt", "transcript", "completion")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_SPEAKERS = {"user": "Human", "assistant": "Assistant"}


@dataclass(frozen=True)
class InputFormat:
    """How a reward model reads a prompt and its completion: by chat template, as a text pair, or by a template."""

    name: str
    templates: tuple[str, ...]  # none for "chat" and "trl"; two make a text pair
    template_options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def choose(
        cls, name: str, template: str | Sequence[str] | None, tokenizer: PreTrainedTokenizerBase
    ) -> "InputFormat":
        """Resolve the `input_format` and `template` options. "auto" goes by what the tokenizer supports."""
        if name not in INPUT_FORMATS:
            raise UserError(f"input_format must be one of {INPUT_FORMATS}, not {name!r}.")
        if template is not None:
            templates = _checked_templates(template)
            if name in ("chat", "trl") or (name == "pair" and len(templates) != 2):
                raise UserError(f"This template does not go with input_format {name!r}. Leave input_format out.")
            return cls("template", templates)
        if name == "trl":
            return cls(name, ())
        if name == "template":
            raise UserError("input_format 'template' needs a template, such as '{prompt}\\n\\n{completion}'.")
        if name == "chat" and not tokenizer.chat_template:
            raise UserError("input_format is 'chat', but the tokenizer has no chat template. Use 'pair' or a template.")
        if name == "chat" or (name == "auto" and tokenizer.chat_template):
            return cls("chat", ())
        if name == "pair" or tokenizer.sep_token:
            return cls("pair", ("{prompt}", "{completion}"))
        return cls("template", ("{prompt}\n\n{completion}",))  # a pair would run together with nothing in between

    def __str__(self) -> str:
        descriptions = {
            "chat": "its chat template",
            "pair": "a text pair of prompt and completion",
            "trl": "TRL's form",
        }
        return descriptions.get(self.name) or f"the template {' + '.join(map(repr, self.templates))}"

    def encode(
        self, tokenizer: PreTrainedTokenizerBase, prompt: Prompt, completion: Completion, **options: Any
    ) -> dict[str, list[int]]:
        """Tokenize one prompt and its completion in this format. `options` go to the tokenizer."""
        prompt, completion = with_prefill_in_the_reply(prompt, completion)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if self.name in ("chat", "trl"):
            if self.name == "trl" and isinstance(prompt, str):
                text = prompt + completion_text(completion)
            else:
                reply = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
                text = tokenizer.apply_chat_template([*messages, *reply], tokenize=False, **self.template_options)
            return dict(tokenizer(text, add_special_tokens=False, verbose=False, **options))
        turns = [(_SPEAKERS.get(m["role"], m["role"].title()), content_text(m.get("content"))) for m in messages]
        transcript = "".join(f"\n\n{speaker}: {text}" for speaker, text in turns)
        values = {
            "prompt": turns[0][1] if len(turns) == 1 else transcript.lstrip(),
            "transcript": f"{transcript}\n\nAssistant:",
            "completion": completion_text(completion),
        }
        # Batches of one, because a tokenizer takes an empty second text for no pair at all.
        texts = [[_PLACEHOLDER.sub(lambda match: values[match[1]], template)] for template in self.templates]
        return {key: rows[0] for key, rows in tokenizer(*texts, verbose=False, **options).items()}


def _checked_templates(template: Any) -> tuple[str, ...]:
    templates = tuple(template) if isinstance(template, list | tuple) else (template,)
    if len(templates) not in (1, 2) or not all(isinstance(part, str) for part in templates):
        raise UserError(f"template must be one text, or two for a text pair, not {excerpt(template)}.")
    used = [name for part in templates for name in _PLACEHOLDER.findall(part)]
    for name in used:
        if name not in _PLACEHOLDERS:
            raise UserError(
                f"The template has {{{name}}}, which is not one of {_PLACEHOLDERS}.{suggest(name, _PLACEHOLDERS)}"
            )
    if "completion" not in used:
        raise UserError("The template has no {completion}, so every rollout of a prompt would get the same score.")
    return templates
