"""`RewardModel`: a sequence classifier as a reward."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from safetensors import safe_open
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from gd2po_trl.common.messages import UserError, logger, suggest
from gd2po_trl.common.pretrained import clean_token, context_length, load_config, load_tokenizer, loading, unsharded
from gd2po_trl.rewards.options import check_options, naming
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.text import Completion, Prompt, completion_text, content_text, with_prefill_in_the_reply

_PLACEHOLDERS = ("prompt", "transcript", "completion")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_DEFAULT_TEMPLATES = {"pair": ("{prompt}", "{completion}"), "auto": ("{prompt}\n\n{completion}",)}
_SPEAKERS = {"user": "Human", "assistant": "Assistant"}
_NO_LIMIT = 10**9  # a tokenizer that states no limit reports a larger number than this
_PAPER_HEAD = "score_head.weight"  # Safe-RLHF's name for what transformers calls `score.weight`


class RewardModel:
    """Scores completions with a sequence classifier. Call it like any TRL reward, or list it in `reward_funcs`.

    Args:
        model: A Hub id or a local folder.
        name: What the logs call it. By default the last part of `model`.
        input_format: "chat" (the model's chat template), "pair" (prompt and completion as a text pair), "template",
            or "trl" (as TRL scores a model that is given by name). "auto" chooses by the tokenizer, and says which.
        template: A text with `{completion}`, and `{prompt}` or `{transcript}` ("\\n\\nHuman: …\\n\\nAssistant:").
            Two texts make a text pair.
        label: The name or index of the label to score. Needed where the model has several.
        output: "logit" or "probability". By default the logit of a model with one output, and else the probability.
        max_length: Longer inputs are cut. By default the most that the model takes.
        truncation_side: "right" or "left".
        batch_size: Inputs in one forward pass.
        dtype: "float32", "bfloat16", "float16", or "auto" for that of the checkpoint.
        device: By default that of this process.
        offload: Keep the weights on the CPU between calls.
        chat_template_kwargs: For the model's chat template.
    """

    def __init__(
        self,
        model: str,
        *,
        name: str | None = None,
        input_format: str = "auto",
        template: str | Sequence[str] | None = None,
        label: str | int | None = None,
        output: str | None = None,
        max_length: int | None = None,
        truncation_side: str = "right",
        batch_size: int = 8,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device | None = None,
        offload: bool = False,
        revision: str | None = None,
        token: str | None = None,
        trust_remote_code: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        model = str(model)
        self.__name__ = name or model.rstrip("/").split("/")[-1]
        with naming(f"Reward model {self.__name__!r}"):
            check_options(input_format=input_format, template=template, output=output, max_length=max_length)
            check_options(batch_size=batch_size, truncation_side=truncation_side)
            check_options(dtype=str(dtype).removeprefix("torch."))
        token = clean_token(token, "token")
        hub_options = {"revision": revision, "token": token, "trust_remote_code": trust_remote_code}
        config = load_config(model, **hub_options)
        self._tokenizer = load_tokenizer(model, truncation_side=truncation_side, **hub_options)
        self._format = InputFormat(*_choose_format(input_format, template, self._tokenizer), chat_template_kwargs or {})
        context = context_length(config) or _NO_LIMIT
        if max_length and max_length > context:
            raise UserError(f"Reward model {self.__name__!r}: max_length must be from 1 to the model's {context}.")
        self._max_length = max_length or min(context, self._tokenizer.model_max_length)
        self.model = _load_classifier(model, config, dtype, hub_options)
        self._label = self._label_index(label)
        self._output = output or ("logit" if self.model.config.num_labels == 1 else "probability")
        self.declared_range = (0.0, 1.0) if self._output == "probability" else None
        self._batch_size = batch_size
        self._device = device
        self._offload = offload
        self._warned_of_cuts = False
        self.origin = Origin(model, {"label": label} if label is not None else {})
        self.settings = [input_format, template, self._label, self._output, self._max_length, truncation_side]
        self.settings += [chat_template_kwargs, self._tokenizer.chat_template]  # all that shapes a score
        logger.info(f"Reward model {self.__name__!r} reads {self._format}, up to {self._max_length} tokens.")

    def __call__(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[Completion],
        log_metric: Callable[[str, float], None] | None = None,
        **kwargs: Any,
    ) -> list[float]:
        encode = partial(self._format.encode, self._tokenizer)
        inputs = [encode(*texts) for texts in zip(prompts, completions, strict=True)]
        too_long = [row for row, encoded in enumerate(inputs) if len(encoded["input_ids"]) > self._max_length]
        for row in too_long:
            inputs[row] = encode(prompts[row], completions[row], truncation=True, max_length=self._max_length)
        if log_metric is not None:
            log_metric(f"rewards/{self.__name__}/truncated", len(too_long))
        if too_long and not self._warned_of_cuts:
            self._warned_of_cuts = True
            logger.warning(
                f"Reward model {self.__name__!r}: {len(too_long)} of {len(inputs)} inputs were cut to "
                f"{self._max_length} tokens. Later cuts are counted in rewards/{self.__name__}/truncated."
            )

        by_length = sorted(range(len(inputs)), key=lambda row: -len(inputs[row]["input_ids"]))
        scores = [0.0] * len(inputs)
        device = self._device or _process_device()
        self.model.to(device)
        try:
            for start in range(0, len(inputs), self._batch_size):
                rows = by_length[start : start + self._batch_size]
                for row, score in zip(rows, self._score([inputs[row] for row in rows], device), strict=True):
                    scores[row] = score
        finally:
            if self._offload:
                self.model.to("cpu")
        return scores

    def _score(self, inputs: list[dict[str, list[int]]], device: str | torch.device) -> list[float]:
        sequences = [encoded["input_ids"] or [self._tokenizer.eos_token_id or 0] for encoded in inputs]
        pad_id = self._tokenizer.pad_token_id or 0
        if self._format.name == "trl":  # it reads the last token that is not the pad token, even a real one
            pad_id = self._tokenizer.eos_token_id if self._tokenizer.pad_token_id is None else pad_id
            self.model.config.get_text_config().pad_token_id = pad_id
        elif hasattr(self.model, "score"):
            # A decoder is read at its last token that is not the pad token, so no input may end in that one.
            last_tokens = {ids[-1] for ids in sequences}
            pad_id = next(candidate for candidate in count() if candidate not in last_tokens)
            self.model.config.get_text_config().pad_token_id = pad_id
        width = max(map(len, sequences))

        def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
            return torch.tensor([row + [filler] * (width - len(row)) for row in rows], device=device)

        mask = [[1] * len(ids) for ids in sequences]
        batch = {"input_ids": padded(sequences, pad_id), "attention_mask": padded(mask, 0)}
        if "token_type_ids" in inputs[0] and not hasattr(self.model, "score"):
            batch["token_type_ids"] = padded([encoded["token_type_ids"] for encoded in inputs], 0)
        with torch.no_grad(), torch.autocast(torch.device(device).type, enabled=False):
            logits = self.model(**batch).logits.float()
        if self._output == "probability":
            independent = logits.size(1) == 1 or self.model.config.problem_type == "multi_label_classification"
            logits = logits.sigmoid() if independent else logits.softmax(1)
        return logits[:, self._label].tolist()

    def _label_index(self, label: str | int | None) -> int:
        names = [name for _, name in sorted(self.model.config.id2label.items())]
        if label is None and len(names) == 1:
            return 0
        if type(label) is int and 0 <= label < len(names):
            return label
        matches = [index for index, name in enumerate(names) if name.lower() == str(label).lower()]
        if len(matches) != 1:
            raise UserError(f"Reward model {self.__name__!r}: label must be one of {names} or an index, not {label!r}.")
        return matches[0]


@dataclass(frozen=True)
class InputFormat:
    """How a reward model reads a prompt and its completion: by chat template, as a text pair, or by a template."""

    name: str
    templates: tuple[str, ...]  # none for "chat" and "trl"; two make a text pair
    template_options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        known = {"chat": "its chat template", "pair": "a text pair of prompt and completion", "trl": "TRL's form"}
        return known.get(self.name) or f"the template {' + '.join(map(repr, self.templates))}"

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


def _choose_format(
    name: str, template: str | Sequence[str] | None, tokenizer: PreTrainedTokenizerBase
) -> tuple[str, tuple[str, ...]]:
    """Resolve the options `input_format` and `template` to a format's name and templates."""
    if template is None:
        if name == "auto":  # without a separator, a pair would run together
            name = "chat" if tokenizer.chat_template else "pair" if tokenizer.sep_token else name
        if name == "template":
            raise UserError("input_format 'template' needs a template, such as '{prompt}\\n\\n{completion}'.")
        if name == "chat" and not tokenizer.chat_template:
            raise UserError("input_format is 'chat', but the tokenizer has no chat template. Use 'pair' or a template.")
        return name, _DEFAULT_TEMPLATES.get(name, ())
    templates = (template,) if isinstance(template, str) else tuple(template)
    used = {each for part in templates for each in _PLACEHOLDER.findall(part)}
    for each in used - set(_PLACEHOLDERS):
        raise UserError(f"The template's {{{each}}} is not one of {_PLACEHOLDERS}.{suggest(each, _PLACEHOLDERS)}")
    if "completion" not in used:
        raise UserError("The template has no {completion}, so every rollout of a prompt would get the same score.")
    if name in ("chat", "trl") or (name == "pair" and len(templates) != 2):
        raise UserError(f"This template does not go with input_format {name!r}. Leave input_format out.")
    return "template", templates


def _process_device() -> torch.device:
    if PartialState._shared_state:  # a trainer has chosen one
        return PartialState._shared_state["device"]
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def _load_classifier(
    name: str, config: PreTrainedConfig, dtype: str | torch.dtype, hub_options: dict[str, Any]
) -> PreTrainedModel:
    """Load a frozen, unsharded reward model, and refuse one that would have untrained weights or lose its bias."""
    with loading("reward model", name), unsharded():
        renames = None
        if (outputs := _paper_head_outputs(name, hub_options)) is not None:
            config.num_labels = outputs
            renames = {r"^score_head\.": "score."}
        model, report = AutoModelForSequenceClassification.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            key_mapping=renames,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **hub_options,
        )
    random_weights = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
    if random_weights:
        raise UserError(
            f"The reward model {name!r} has no trained weights for {', '.join(random_weights[:4])}, so its scores "
            "would be random. Give a sequence classifier, or a model whose head is saved as score_head.weight."
        )
    if "score.bias" in report["unexpected_keys"]:
        raise UserError(f"The head of the reward model {name!r} has a bias, which {type(model).__name__} would drop.")
    return model.eval().requires_grad_(False)


def _paper_head_outputs(name: str, hub_options: dict[str, Any]) -> int | None:
    """The number of outputs of the checkpoint's `score_head.weight`, which its config lacks. None without that head."""
    options = {key: value for key, value in hub_options.items() if key != "trust_remote_code"}

    def fetch(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **options)

    weights = fetch(SAFE_WEIGHTS_NAME)
    if weights is None and (index := fetch(SAFE_WEIGHTS_INDEX_NAME)):
        shard = json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].get(_PAPER_HEAD)
        weights = shard and fetch(shard)
    if not weights:
        return None
    with safe_open(weights, "pt") as file:
        names = file.keys()
        return file.get_slice(_PAPER_HEAD).get_shape()[0] if _PAPER_HEAD in names else None
