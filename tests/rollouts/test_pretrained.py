"""Pretrained models in BF16 under `generate`: a healthy gap is rounding, and a fault still shows beside it."""

import copy
import os

import pytest
import torch
from test_causes import signs
from transformers import AutoModelForCausalLM, AutoTokenizer

from accuracy_kit import Recorder
from accuracy_kit.readers.registry import open_one

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PROMPTS = ["The capital of France is", "Once upon a time there was a very old", "In 1905 the young physicist", "My dog"]
CASES = {
    "healthy": ({}, []),
    "autocast": ({"autocast": True}, []),
    "temperature": ({"trainer_temperature": 1.0}, ["temperature"]),
    "top-p": ({"top_p": 0.9}, ["top-p"]),
    "never synced": ({"syncs": False}, ["behind"]),
    "positions": ({"decodes_from_padding": True}, ["left padding"]),
}


def trained(name, device, folder, autocast=False, trainer_temperature=0.8, top_p=1.0, syncs=True, **faults):
    name = os.environ.get("PRETRAINED_" + name.rpartition("/")[2][:4].upper(), name)  # a folder, without a network
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    dtype = torch.float32 if autocast else torch.bfloat16
    policy = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
    engine = copy.deepcopy(policy).bfloat16().requires_grad_(False)
    if faults:  # as if the cache's length were the position

        def from_the_cache(_, args, kwargs):
            if kwargs["input_ids"].shape[1] == 1:
                kwargs["position_ids"] = torch.full_like(kwargs["position_ids"], kwargs["attention_mask"].shape[1] - 1)

        engine.register_forward_pre_hook(from_the_cache, with_kwargs=True)
    groups, length = (2, 12) if device == "cpu" else (8, 96)
    prompts = tokenizer(PROMPTS * groups, return_tensors="pt", padding=True).to(device)
    settings = {"do_sample": True, "temperature": 0.8, "top_k": 0, "top_p": top_p, "max_new_tokens": length}
    optimizer, start = torch.optim.SGD(policy.parameters(), 1e-2), prompts.input_ids.shape[1]
    torch.manual_seed(0)
    with Recorder(policy, optimizer, folder):
        for _ in range(2):
            if syncs:
                engine.load_state_dict(policy.state_dict())
            ids = engine.generate(**prompts, **settings, pad_token_id=tokenizer.eos_token_id)
            is_end = (ids[:, start:] == tokenizer.eos_token_id).long()
            kept = is_end.cumsum(1) - is_end == 0
            mask = torch.cat([prompts.attention_mask, kept], 1)
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                logits = policy(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
            logits = logits[:, start - 1 : -1].float() / trainer_temperature
            logprobs = logits.log_softmax(-1).gather(2, ids[:, start:, None])[..., 0]
            rewards = (ids[:, start:] % 2).float().mean(1, keepdim=True)
            (-logprobs * (rewards - rewards.mean()) * kept).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return open_one(folder)


@pytest.mark.sweep
@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [SMOL, GPT2])
@pytest.mark.parametrize("case", CASES)
def test_rounding_is_told_from_a_fault(case, name, device, tmp_path):
    options, expected = CASES[case]
    record = trained(name, device, tmp_path, **options)
    account = record.metadata.checked["rollouts"]
    print("GAP", case, name, device, {key: account[key] for key in ("tokens", "mean", "largest", "rounding")})
    assert signs(record) == expected
    if not expected:
        assert (account["gap"], account["rounding_is_measured"]) == ("rounding", True)
        assert account["rounding"] / 20 < account["mean"] < account["rounding"] / 2
