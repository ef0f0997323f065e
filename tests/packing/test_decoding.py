"""Generation that drops finished rows and holds each prompt once, against transformers' own."""

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, GenerationConfig

from gd2po_trl.packing import prefill
from gd2po_trl.packing.shared_cache import GroupedCache, SharedCache
from tests.support import families


@pytest.mark.parametrize(
    ("family", "width", "kind"),
    [
        ("llama", 9, DynamicCache),
        ("llama", 9, GroupedCache),
        ("llama", 200, SharedCache),
        ("qwen3", 200, SharedCache),
        ("gemma3_text", 200, DynamicCache),
    ],
)
@torch.no_grad()
def test_finished_rows_are_dropped_and_the_tokens_stay_the_same(tmp_path, family, width, kind):
    model = AutoModelForCausalLM.from_pretrained(families.save(tmp_path / "model", family)).eval()
    torch.manual_seed(0)
    vocabulary = model.config.vocab_size
    stops = list(range(3, vocabulary, 12))
    ids = torch.randint(3, vocabulary, (4, width))
    ids[0, -1] = stops[0]  # a prompt's own last token ends nothing
    mask = (torch.arange(width) >= torch.tensor([0, 3, 0, 5])[:, None]).long()
    ids, mask = (each.repeat_interleave(torch.tensor([1, 7, 4, 4]), dim=0) for each in (ids * mask, mask))
    config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=80, eos_token_id=stops, pad_token_id=0)
    config.update(output_logits=True, return_dict_in_generate=True)

    def generate(**prefilled):
        torch.manual_seed(1)
        return model.generate(input_ids=ids, attention_mask=mask, generation_config=config, **prefilled)

    expected = generate()
    rows = []
    fill = prefill._fill_from_tree if kind is DynamicCache else prefill._fill_shared
    with prefill._decoding(fill, model, ids, mask, config) as prefilled:
        model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
        found = generate(**prefilled)
    assert type(prefilled["cache"]) is kind
    assert torch.equal(found.sequences, expected.sequences) and rows[0] == 16 and rows[-1] <= 4
    ends = torch.isin(expected.sequences[:, width:], torch.tensor(stops)).long()
    is_live = ends.cumsum(1) - ends == 0
    torch.testing.assert_close(*(torch.stack(each.logits, 1)[is_live] for each in (found, expected)))
