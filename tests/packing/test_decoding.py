"""Generation that drops finished rows and holds each prompt once, against transformers' own."""

from functools import partial
from unittest import mock

import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, DynamicCache, GenerationConfig

from gd2po_trl.packing import prefill
from gd2po_trl.packing.check import check_packing
from gd2po_trl.packing.prefill import GroupedCache, SharedCache
from tests.support import families, tiny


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

    def generate(**given):
        torch.manual_seed(1)
        return model.generate(**given)

    expected = generate(input_ids=ids, attention_mask=mask, generation_config=config)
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


def tokens_of_both(model, width, new_tokens, **options):
    """What transformers samples, and what we do. Half of the rows have a shorter prompt, and many stop early."""
    torch.manual_seed(0)
    ids = torch.randint(3, tiny.VOCABULARY, (4, width)).repeat_interleave(4, dim=0)
    mask = (torch.arange(width) >= torch.tensor([0, 4, 5, 6]).repeat_interleave(4)[:, None]).long()
    stops = list(range(3, tiny.VOCABULARY, 20))
    config = GenerationConfig(do_sample=True, max_new_tokens=new_tokens, eos_token_id=stops, pad_token_id=0, **options)
    shared = prefill.SharedPrefill(check_packing(model, model, model.device))
    for generate in (model.generate, partial(shared.generate, model, model.generate)):
        torch.manual_seed(1)
        yield generate(input_ids=ids * mask, attention_mask=mask, generation_config=config).tolist()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
@torch.no_grad()
def test_a_model_that_was_saved_without_a_cache_gives_its_own_tokens(tmp_path, warned, family):
    model = AutoModelForCausalLM.from_pretrained(families.save(tmp_path / "model", family), use_cache=False).eval()
    model.generation_config.use_cache = False
    theirs, ours = tokens_of_both(model, 10, 12)
    assert ours == theirs and warned() == []


@torch.no_grad()
def test_our_decoding_leaves_cudnn_out_and_the_setting_as_it_was(model):
    loaded = AutoModelForCausalLM.from_pretrained(model).eval()
    both, enabled = tokens_of_both(loaded, 10, 12), []
    loaded.lm_head.register_forward_pre_hook(lambda *_: enabled.append(torch.backends.cuda.cudnn_sdp_enabled()))
    next(both)
    assert all(enabled)
    next(both)
    assert enabled[-12:] == [False] * 12 and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("options", [{}, {"temperature": 0.2, "top_k": 6}, {"top_p": 0.6}], ids=str)
@torch.no_grad()
def test_drawing_by_blocks_gives_the_distribution_of_transformers(model, monkeypatch, options):
    monkeypatch.setattr(prefill, "_WORTH_DRAWING", 0)
    monkeypatch.setattr(prefill, "_BLOCK", 23)  # which leaves a short one at the end
    monkeypatch.setattr(torch, "multinomial", mock.Mock(wraps=torch.multinomial))
    loaded = AutoModelForCausalLM.from_pretrained(model).eval()
    ids = torch.arange(3, 9).repeat(6000, 1)
    config = GenerationConfig(do_sample=True, max_new_tokens=1, pad_token_id=0, **{"top_k": 0} | options)
    theirs = loaded.generate(ids[:1], config, output_scores=True, return_dict_in_generate=True)
    expected = theirs.scores[0][0].double().softmax(0) * len(ids)
    torch.manual_seed(0)
    with prefill._decoding(prefill._fill_shared, loaded, ids, torch.ones_like(ids), config) as given:
        counts = loaded.generate(**given)[:, -1].bincount(minlength=len(expected))
    widths = [call.args[0].size(1) for call in torch.multinomial.call_args_list]
    assert widths == [len(expected), len(expected) // 23 + 1, 23]  # theirs, and then ours
    assert config.do_sample and not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.01


@torch.no_grad()
def test_drawing_by_blocks_leaves_greedy_tokens_and_stop_strings_as_they_are(model, monkeypatch, warned):
    monkeypatch.setattr(prefill, "_WORTH_DRAWING", 0)
    loaded, tokenizer = AutoModelForCausalLM.from_pretrained(model).eval(), tiny.tokenizer()
    ids = torch.arange(40, 46).repeat(2, 1)
    given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    generate = partial(loaded.generate, tokenizer=tokenizer)
    shared = partial(prefill.SharedPrefill(check_packing(loaded, loaded, loaded.device)).generate, loaded, generate)
    config = GenerationConfig(do_sample=False, max_new_tokens=12, pad_token_id=0)
    assert shared(**given, generation_config=config).equal(generate(**given, generation_config=config))
    (letter,) = tokenizer.encode("a", add_special_tokens=False)
    others = [token for token in range(tiny.VOCABULARY) if token != letter]
    config.update(do_sample=True, stop_strings=["aaa"], suppress_tokens=others)
    assert shared(**given, generation_config=config)[:, 6:].tolist() == [[letter] * 3] * 2 and warned() == []


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}


@pytest.mark.parametrize("new_tokens", [13, 14, 15, 60])
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 24}),
        ("phi3", {"original_max_position_embeddings": 24}),
        ("llama", {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 24}),
    ],
)
@torch.no_grad()
def test_a_completion_may_grow_past_the_length_at_which_rope_changes(tmp_path, warned, family, shape, new_tokens):
    model = AutoModelForCausalLM.from_pretrained(families.save(tmp_path / "model", family, **shape)).eval()
    theirs, ours = tokens_of_both(model, 10, new_tokens)
    assert ours == theirs and warned() == []


def repeat_the_first_position(monkeypatch):
    def select(self, model, args, inputs, select=prefill._UnfinishedRows.select):
        is_first = self._written is None
        args, inputs = select(self, model, args, inputs)
        return args, inputs if is_first else inputs | {"position_ids": inputs["position_ids"] * 0}

    monkeypatch.setattr(prefill._UnfinishedRows, "select", select)


def keep_the_wrong_rows(monkeypatch):
    select = prefill.PreallocatedLayer.batch_select_indices
    monkeypatch.setattr(prefill.PreallocatedLayer, "batch_select_indices", lambda self, rows: select(self, rows - 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [repeat_the_first_position, keep_the_wrong_rows])
@torch.no_grad()
def test_the_trial_catches_a_fault_that_shows_only_in_later_tokens(model, warned, monkeypatch, fault, dtype):
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).eval()
    list(tokens_of_both(loaded, 10, 2))
    assert warned() == []
    fault(monkeypatch)
    list(tokens_of_both(loaded, 10, 2))
    assert len(warned("the model's logits come out differently")) == 1
    after_a_failure = prefill._decoding(None, loaded, torch.ones(2, 3).long(), torch.ones(2, 3), GenerationConfig())
    with mock.patch.object(prefill, "weights_laid_out_once") as laid_out, after_a_failure:
        assert not laid_out.called  # the trial may have failed because of that
