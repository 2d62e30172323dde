"""A hand-written policy gradient, with a switch for each way in which one is written, rightly or wrongly."""

import contextlib
import copy
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from policies import END, PAD, VOCABULARY, Policy, Server, for_server, plain_weights, with_lora

import accuracy_kit


@dataclass(frozen=True)
class Loop:
    seed: int = 0
    steps: int = 4
    rows: int = 12
    lr: float = 3e-3
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    autocast: bool = False
    lora: bool = False
    experts: bool = False
    dropout: float = 0.0
    # The engine.
    engine: str = "policy"  # or a "copy", or a "server"
    engine_dtype: torch.dtype | None = None
    sync: str = "always"  # or "never", or "late"
    left_out: str = ""
    order: str = "qkv"
    merges: bool = True
    engine_fault: str = ""
    # The sampling.
    temperature: float = 0.8
    top_k: int = 0
    top_p: float = 1.0
    penalty: float = 0.0
    draw: str = "multinomial"  # or "sorted", "categorical" or "gumbel", or "hidden" from the kit
    in_module: bool = False
    cached: bool = True
    pads_the_finished: bool = True
    sampler_skips_padding: bool = True
    hands_in: str = ""  # "logprobs", and with them "weights" or "step", or "raw" or "shifted" ones
    # The trainer.
    trainer_temperature: float | None = None
    renormalises: bool = False
    trainer_skips_padding: bool = True
    layout: str = "padded"  # or "packed", or "unfed" without the last token
    in_place: bool = False
    shift: int = 0
    tokens_fault: str = ""
    objective: str = "advantages"  # or "imitation", "distillation" or "binary"
    entropy: float = 0.0
    kl: float = 0.0
    bare_head: bool = False
    updates: int = 1
    micro_batches: int = 1


def truncated(logits, loop):
    if loop.top_k:
        logits = logits.masked_fill(logits < logits.topk(loop.top_k).values[..., -1:], -torch.inf)
    if loop.top_p < 1:
        chances, order = logits.softmax(-1).sort(descending=True)
        is_out = chances.cumsum(-1) - chances >= loop.top_p
        logits = logits.masked_fill(is_out.scatter(-1, order, is_out), -torch.inf)
    return logits


def drawn(logits, loop, generator):
    if loop.draw == "sorted":
        chances, order = logits.softmax(-1).sort(descending=True)
        return order.gather(1, chances.multinomial(1, generator=generator))[:, 0]
    if loop.draw == "categorical":
        return torch.distributions.Categorical(logits=logits).sample()
    if loop.draw in ("gumbel", "hidden"):
        return (logits.float() - torch.empty_like(logits.float()).exponential_(generator=generator).log()).argmax(1)
    return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]


def positions_of(mask, skips_padding):
    return (mask.cumsum(1) - 1).clamp(min=0) if skips_padding else torch.ones_like(mask).cumsum(1) - 1


@torch.no_grad()
def generate(engine, prompts, loop, generator):
    """The completions, their mask and log-probabilities, and the tokens that were left to draw from."""
    ids, mask, cache = prompts, (prompts != PAD).long(), {} if loop.cached else None
    done, columns = torch.zeros_like(prompts[:, 0]).bool(), []
    for _ in range(10):
        fed = 1 if cache else ids.shape[1]
        positions = positions_of(mask, loop.sampler_skips_padding)[:, -fed:]
        with unseen() if loop.draw == "hidden" else contextlib.nullcontext():
            raw = engine(ids[:, -fed:], attention_mask=mask, position_ids=positions, cache=cache)[:, -1]
        logits = truncated(
            raw.scatter_add(1, ids, torch.full_like(ids, 1).to(raw) * -loop.penalty) / loop.temperature, loop
        )
        token = drawn(logits, loop, generator)
        logprob = (raw if loop.hands_in == "raw" else logits).float().log_softmax(-1).gather(1, token[:, None])[:, 0]
        token = token.masked_fill(done & loop.pads_the_finished, PAD)
        columns.append((token, ~done, logprob, logits > -torch.inf))
        ids, mask, done = torch.cat([ids, token[:, None]], 1), F.pad(mask, (0, 1), value=1), done | (token == END)
    return [torch.stack(column, 1) for column in zip(*columns, strict=True)]


class Sampling(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, prompts, loop, generator):
        return generate(self.model, prompts, loop, generator)


@contextlib.contextmanager
def unseen():
    """As an engine on another machine would be."""
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, torch.nn.Module, "__call__", torch.nn.Module.__call__)
        torch.nn.Module.__call__ = torch.nn.Module._wrapped_call_impl
        yield


def prompts_of(loop, generator):
    prompts = torch.randint(2, VOCABULARY, (loop.rows // 3, 6), generator=generator, device=loop.device)
    pads = torch.arange(len(prompts), device=loop.device) % 3
    return prompts.masked_fill(torch.arange(6, device=loop.device) < pads[:, None], PAD).repeat_interleave(3, 0)


def logits_of(policy, prompts, completions, kept, loop):
    """Those that predict the completions, unless the loop is off by one."""
    ids, mask = torch.cat([prompts, completions], 1), torch.cat([prompts != PAD, kept], 1).long()
    if loop.tokens_fault == "reads padding":
        mask[:, : prompts.shape[1]] = 1
    start, length = prompts.shape[1] - 1 + loop.shift, completions.shape[1]
    if loop.layout == "packed":
        packed = policy(ids[mask.bool()][None], position_ids=positions_of(mask, True)[mask.bool()][None])[0]
        return packed.new_zeros(*ids.shape, VOCABULARY).index_put((mask.bool(),), packed)[:, start : start + length]
    if loop.layout == "unfed":
        ids, mask = ids[:, :-1], mask[:, :-1]
    told = {"position_ids": positions_of(mask, True)} if loop.trainer_skips_padding else {}
    logits = policy(ids, attention_mask=mask, **told, **{"hidden": True} if loop.bare_head else {})
    if loop.bare_head:
        logits = F.linear(logits, policy.head.weight, policy.head.bias)
    if loop.in_place:
        logits.div_(loop.trainer_temperature or loop.temperature)
    return logits[:, start : start + length]


def loss_of(policy, batch, loop):
    prompts, completions, kept, old, support, advantages = batch
    completions, weights = completions.clone(), kept.clone()
    if loop.tokens_fault == "tokenised":
        completions[::3, 2] = torch.where(kept[::3, 2:].sum(1) > 1, completions[::3, 2] % 30 + 3, completions[::3, 2])
    if loop.tokens_fault == "end token":
        weights &= completions != END
    if loop.tokens_fault == "padding":
        kept = weights = torch.ones_like(kept)
    if loop.tokens_fault == "first token":
        weights[:, 0] = False
    logits = logits_of(policy, prompts, completions, kept, loop).float()
    if loop.tokens_fault == "mask early":
        logits = logits_of(policy, prompts, completions, kept, replace(loop, shift=-1))
        completions = torch.cat([prompts[:, -1:], completions[:, :-1]], 1)
    logits = logits if loop.in_place else logits / (loop.trainer_temperature or loop.temperature)
    if loop.renormalises:
        logits = logits.masked_fill(~support & kept[..., None], -torch.inf)
    if loop.objective == "distillation":
        teacher = (logits.detach() + 2 * torch.randn_like(logits)).softmax(-1)
        return (F.kl_div(logits.log_softmax(-1), teacher, reduction="none").sum(-1) * weights).mean()
    logprobs = logits.gather(2, completions[..., None])[..., 0] - logits.logsumexp(-1)
    if loop.objective == "imitation":
        return -(logprobs * weights).sum() / weights.sum()
    terms = logprobs * advantages[:, None]
    if loop.updates > 1:
        ratio = (logprobs - old).exp()
        terms = torch.minimum(ratio * advantages[:, None], ratio.clamp(0.8, 1.2) * advantages[:, None])
    if loop.entropy:
        terms = terms - loop.entropy * (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    if loop.kl:
        prior = torch.linspace(0, 3, VOCABULARY, device=logits.device).sin().log_softmax(0)
        terms = terms - loop.kl * (logits.softmax(-1) * (logits.log_softmax(-1) - prior)).sum(-1)
    return -(terms * weights).sum() / weights.sum()


def batch_of(prompts, sampled, loop):
    completions, kept = sampled[:2]
    rewards = ((completions % 2 == 0) & kept).sum(1).float().view(-1, 3)
    advantages = (rewards > 2).float() if loop.objective == "binary" else rewards - rewards.mean(1, keepdim=True)
    return [prompts, *sampled, advantages.view(-1)]


def new_policy(loop):
    torch.manual_seed(loop.seed)
    policy = Policy(experts=loop.experts, dropout=loop.dropout)
    policy = (with_lora(policy) if loop.lora else policy).to(loop.device, loop.dtype)
    return policy, torch.optim.AdamW([item for item in policy.parameters() if item.requires_grad], loop.lr)


def new_engine(loop):
    engine = Server() if loop.engine == "server" else Policy(experts=loop.experts)
    if loop.engine_fault == "balance":
        for block in engine.blocks:
            block.mix.balance[::2] = 0.5
    if loop.engine_fault == "epsilon":
        engine.blocks[1].norm.eps = 0.5
    return engine.to(loop.device, loop.engine_dtype or loop.dtype).eval().requires_grad_(False)


def weights_to_send(policy, loop, is_first):
    weights = plain_weights(policy, loop.merges)
    weights = for_server(weights, loop.order) if loop.engine == "server" else weights
    return copy.deepcopy({name: item for name, item in weights.items() if is_first or name != loop.left_out})


def hand_in(prompts, sampled, engine, step, loop):
    completions, kept, logprobs, _ = sampled
    told = {"weights": {"weights": engine}, "step": {"step": step}}.get(loop.hands_in, {})
    if loop.hands_in == "shard":  # as the last of two tensor-parallel ranks has them
        told = {"weights": {name: item.chunk(2)[1] for name, item in engine.state_dict().items()}}
    if loop.hands_in == "lists":
        lengths = kept.sum(1).tolist()
        ragged = (
            [row[:length] for row, length in zip(side.tolist(), lengths, strict=True)]
            for side in (completions, logprobs)
        )
        accuracy_kit.rollout(*ragged)
    else:
        logprobs = logprobs.roll(1, 1) if loop.hands_in == "shifted" else logprobs
        accuracy_kit.rollout(completions, logprobs, mask=kept, prompts=prompts.cpu().numpy(), **told)


def train(policy, optimizer, loop, remote=None, rank=0):
    """`remote` is an engine elsewhere, with `load` and `generate`. Return what was sampled."""
    generator = torch.Generator(loop.device).manual_seed(loop.seed + 1 + rank)
    inner = getattr(policy, "module", policy)
    engine = remote or (inner if loop.engine == "policy" else new_engine(loop))
    sent, batches, step = [], [], 0
    while step < loop.steps:
        if loop.engine != "policy":
            sent.append((step, weights_to_send(inner, loop, not sent)))
            held, weights = sent[{"always": -1, "never": 0, "late": max(len(sent) - 2, 0)}[loop.sync]]
            engine.load_state_dict(weights, strict=False)
        prompts = prompts_of(loop, generator)
        with torch.autocast(loop.device, torch.bfloat16, enabled=loop.autocast):
            policy.eval()
            own = Sampling(engine) if loop.in_module else partial(generate, engine)
            sampled = remote.generate(prompts) if remote else own(prompts, loop, generator)
            policy.train()
        if loop.hands_in:
            hand_in(prompts, sampled, engine, held, loop)
        batch = batch_of(prompts, sampled, loop)
        for _ in range(loop.updates):
            for part in torch.randperm(loop.rows, generator=generator, device=loop.device).chunk(loop.micro_batches):
                with torch.autocast(loop.device, torch.bfloat16, enabled=loop.autocast):
                    loss = loss_of(policy, [column[part] for column in batch], loop)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
        batches.append(batch)
    return batches
