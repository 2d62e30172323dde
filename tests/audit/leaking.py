"""Trainings in which a token reads what it must not, and correct ones that could be taken for them."""

import torch
import torch.nn.functional as F
from torch import nn

from small_transformer import (
    BATCH,
    LENGTH,
    VOCABULARY,
    WIDTH,
    Applied,
    Transformer,
    causal,
    correct,
    faulty,
    features,
    fit,
    lower,
    next_token_loss,
    tokens,
    under,
)

ATTENTION, MLP = "blocks.1.attention", "blocks.1.mlp"
POSITIONS = torch.arange(LENGTH)
LENGTHS = torch.tensor([12, 9, 5, 7])
PACKED = torch.cat([torch.arange(5), torch.arange(3), torch.arange(4)]).expand(BATCH, LENGTH)


def _everything(q, k, v, **_):
    return F.scaled_dot_product_attention(q, k, v)


@faulty("future-leak", ATTENTION, "future", "samples", "gradients")
def mask_off_by_one(bug, dtype=None):
    fit(Transformer(lambda q, k, v: under(torch.ones(LENGTH, LENGTH).tril(int(bug)).bool(), q, k, v)), dtype=dtype)


@faulty("future-leak", ATTENTION, "future", "samples", "gradients")
def mask_off_by_one_in_bf16(bug):
    mask_off_by_one(bug, torch.bfloat16)


@faulty("future-leak", ATTENTION, "future")
def one_pair_leaks(bug):
    allowed = lower()
    allowed[7, 8] = bug
    fit(Transformer(lambda q, k, v: under(allowed, q, k, v)))


class _Convolution(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.filter, self.before = nn.Conv1d(WIDTH, WIDTH, 3), before

    def forward(self, x):
        return self.filter(F.pad(x.mT, (self.before, 2 - self.before))).mT


@faulty("future-leak", f"{MLP}.filter", "future")
def convolution_padded_on_both_sides(bug):
    fit(Transformer(mlp=_Convolution(1 if bug else 2)))


@faulty("future-leak", None, "future")
def labels_not_shifted(bug):
    model = Transformer()
    fit(
        model,
        lambda ids: F.cross_entropy(model(ids).mT, ids) if bug else F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:]),
    )


@faulty("labels-shifted", None, "future")
def labels_shifted_twice(bug):
    model = Transformer()
    fit(model, lambda ids: next_token_loss(model(ids), ids.roll(-1, 1) if bug else ids))


@faulty("future-leak", ATTENTION, "future", "samples")
def positions_first(bug):
    model = Transformer(_everything if bug else causal)

    def loss_of(ids):
        ids = ids.T.contiguous()
        return F.cross_entropy(model(ids[:-1].T).transpose(0, 1).flatten(0, 1), ids[1:].flatten())

    fit(model, loss_of)


@faulty("future-leak", ATTENTION, "future")
def only_labelled_rows_reach_the_loss(bug):
    model = Transformer(_everything if bug else causal)

    def loss_of(ids):
        labels = ids[:, 1:].masked_fill(POSITIONS[1:] < LENGTHS[:, None] // 2, -100)
        return F.cross_entropy(model(ids)[:, :-1][labels >= 0], labels[labels >= 0])

    fit(model, loss_of)


def _within(numbers):
    return lambda q, k, v, **_: under(lower() & (numbers[:, :, None] == numbers[:, None]), q, k, v)


@faulty("document-leak", ATTENTION, "documents", "future")
def boundary_off_by_one(bug):
    numbers = (PACKED == 0).cumsum(1)
    model = Transformer(_within(numbers.roll(1, 1) if bug else numbers), attend_first=_within(numbers))
    fit(model, lambda ids: next_token_loss(model(ids, position_ids=PACKED), ids))


@faulty("document-leak", f"{MLP}.filter", "documents")
def convolution_across_documents(bug):
    attend = _within((PACKED == 0).cumsum(1))
    model = Transformer(attend, _Convolution(2) if bug else None, attend)
    ends = (torch.tensor([5, 3, 4]).repeat(BATCH)).cumsum(0)
    fit(model, lambda ids: next_token_loss(model(ids, cu_seqlens=F.pad(ends, (1, 0)).int()), ids))


def _masked(q, k, v, attention_mask):
    return under(lower() & attention_mask.bool()[:, None], q, k, v)


def _fit_left_padded(model, gives_mask=True):
    mask = (LENGTH - LENGTHS[:, None] <= POSITIONS).long()

    def loss_of(ids):
        logits = model(ids * mask, **{"attention_mask": mask} if gives_mask else {})
        return next_token_loss(logits, ids.masked_fill(mask.cumsum(1) < 2, -100))

    fit(model, loss_of)


@faulty("padding-leak", ATTENTION, "padding", "future")
def left_padding_is_read(bug):
    _fit_left_padded(Transformer(causal if bug else _masked, attend_first=_masked))


@faulty("padding-leak", "blocks.0.attention", "padding")
def mask_forgotten(bug):
    attend = causal if bug else _masked
    _fit_left_padded(Transformer(attend, attend_first=attend), gives_mask=not bug)


class _Classifier(nn.Module):
    def __init__(self, pools_padding=False, batch_first=True):
        super().__init__()
        self.embed, self.head, self.pools_padding = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, 3), pools_padding
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, batch_first=batch_first)

    def forward(self, tokens, padding_mask=None):
        x = self.layer(self.embed(tokens), src_key_padding_mask=padding_mask)
        return self.head((x if self.pools_padding or padding_mask is None else x * ~padding_mask[..., None]).mean(1))


@faulty("padding-leak", "_Classifier", "padding", "samples")
def mean_over_padding(bug):
    model, pads = _Classifier(bug), LENGTHS[:, None] <= POSITIONS
    fit(model, lambda ids: F.cross_entropy(model(ids * ~pads, pads), ids[:, 0] % 3))


@faulty("sample-leak", "layer.self_attn", "samples")
def batch_first_forgotten(bug):
    model = _Classifier(batch_first=not bug)
    fit(model, lambda ids: F.cross_entropy(model(ids), ids[:, 0] % 3))


@faulty("sample-leak", MLP, "samples")
def norm_over_everything(bug):
    fit(Transformer(mlp=Applied(lambda x: x * (x.square().mean() if bug else x.square().mean(-1, True)).rsqrt())))


def _fit_features(model, **given):
    fit(model, lambda batch: F.cross_entropy(model(batch[0], **given), batch[1]), features())


@faulty("sample-leak", "1", "samples")
def softmax_over_the_batch(bug):
    _fit_features(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Softmax(0 if bug else 1), nn.Linear(WIDTH, 5)))


@correct("samples")
def batch_norm():
    _fit_features(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(True), nn.Linear(WIDTH, 5)))


@correct("samples")
def batch_norm_by_hand():
    _fit_features(nn.Sequential(Applied(lambda x: (x - x.mean(0)) / (x.std(0) + 1e-5)), nn.Linear(WIDTH, 5)))


@correct("samples", "future")
def batch_norm_over_tokens():
    norm = nn.BatchNorm1d(WIDTH)
    model = Transformer(mlp=Applied(lambda x: norm(x.mT).mT))
    model.norm = norm
    fit(model)


class _Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = _Classifier(), nn.Linear(WIDTH, 3)

    def forward(self, ids, images):
        return F.normalize(self.text(ids)) @ F.normalize(self.image(images)).T


@correct("samples")
def contrastive():
    model = _Towers()
    fit(model, lambda ids: F.cross_entropy(model(ids, torch.randn(BATCH, WIDTH)), torch.arange(BATCH)))


class _Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 5)

    def forward(self, x, edges):
        x = self.inner(x)
        return self.outer(x.index_add(0, edges[0], x[edges[1]]))


@correct(note="as on a graph")
def graph():
    _fit_features(_Graph(), edges=torch.tensor([[0, 1, 2, 3, 4], [1, 2, 3, 4, 5]]))


@correct("future")
def prefix_model():
    prefix = LENGTHS[:, None] // 2 > POSITIONS

    def attend(q, k, v):
        return under(lower() | prefix[:, None], q, k, v)

    model = Transformer(attend, attend_first=attend)
    fit(model, lambda ids: next_token_loss(model(ids), ids.masked_fill(prefix, -100)))


@correct("samples")
def masked_tokens():
    model = Transformer(_everything, attend_first=_everything)

    def loss_of(ids):
        hidden = torch.rand(ids.shape) < 0.4
        return F.cross_entropy(model(ids * ~hidden).flatten(0, 1), ids.masked_fill(~hidden, -100).flatten())

    fit(model, loss_of)


@correct("samples")
def encoder_gives_its_input_back():
    model = Transformer(_everything)
    fit(model, lambda ids: F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()))


class _Experts(nn.Module):
    """The tokens with the highest scores fill each expert, whatever their sample and position."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 3), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        flat = x.flatten(0, 1)
        scores, chosen = self.router(flat).softmax(-1).max(-1)
        result = torch.zeros_like(flat)
        for index, expert in enumerate(self.experts):
            own = (chosen == index).nonzero().flatten()
            own = own[scores[own].argsort(descending=True)[:10]]
            result[own] = expert(flat[own]) * scores[own, None]
        return result.view_as(x)


@correct("samples", "future", "gradients")
def experts_with_a_capacity():
    fit(Transformer(mlp=_Experts()))


@correct("future", "gradients")
def causal_convolution_by_fft():
    kernel = torch.fft.rfft(0.5 ** POSITIONS.float(), 2 * LENGTH)[:, None]
    fit(
        Transformer(
            mlp=Applied(lambda x: torch.fft.irfft(torch.fft.rfft(x.float(), 2 * LENGTH, 1) * kernel, dim=1)[:, :LENGTH])
        ),
        dtype=torch.bfloat16,
    )


@correct("future")
def second_head_predicts_further():
    model = Transformer()

    def loss_of(ids):
        logits = model(ids)
        return next_token_loss(logits, ids) + 0.1 * next_token_loss(logits[:, :-1].flip(-1), ids[:, 1:])

    fit(model, loss_of)


class _Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.body = nn.Transformer(WIDTH, 2, 1, 1, 24)

    def forward(self, src, tgt, src_padding_mask, tells_decoder):
        masks = {
            "src_key_padding_mask": src_padding_mask,
            "memory_key_padding_mask": src_padding_mask if tells_decoder else None,
        }
        return self.head(self.body(self.embed(src), self.embed(tgt), tgt_mask=~lower(len(tgt)), **masks))


@faulty("padding-leak", "body.decoder.layers.0.multihead_attn", "future", "padding", "samples")
def decoder_reads_the_sources_padding(bug):
    model, pads = _Translator(), LENGTHS[:, None] <= POSITIONS

    def loss_of(ids):
        logits = model((ids * ~pads).T, ids.flip(1).T[:-3], pads, not bug)
        return F.cross_entropy(logits.flatten(0, 1), ids.flip(1).T[1:-2].flatten())

    fit(model, loss_of, tokens())


class _Batched(Transformer):
    def forward(self, batch):
        return super().forward(batch["input_ids"], attention_mask=batch["attention_mask"])


@faulty("padding-leak", ATTENTION, "padding")
def batch_in_a_dictionary(bug):
    model, mask = (
        _Batched(causal if bug else _masked, attend_first=_masked),
        (LENGTH - LENGTHS[:, None] <= POSITIONS).long(),
    )
    fit(model, lambda ids: model({"input_ids": ids, "attention_mask": mask})[:, -1].square().mean())


@faulty("future-leak", ATTENTION, "future")
def one_hot_labels(bug):
    model = Transformer(_everything if bug else causal)
    fit(model, lambda ids: -(model(ids[:, :-1]).log_softmax(-1) * F.one_hot(ids[:, 1:], VOCABULARY).float()).mean())


@faulty("document-leak", ATTENTION, "documents")
def documents_by_a_mask_in_blocks(bug):
    numbers = (PACKED == 0).cumsum(1)
    model = Transformer(causal if bug else _within(numbers), attend_first=_within(numbers))
    mask = lower() & (numbers[:, :, None] == numbers[:, None])
    fit(model, lambda ids: next_token_loss(model(ids, mask=mask[:, None]), ids))


class _Denoiser(nn.Module):
    def __init__(self, spread):
        super().__init__()
        self.time, self.out, self.spread = nn.Linear(1, WIDTH), nn.Linear(WIDTH, WIDTH), spread

    def forward(self, x, t):
        return self.out((x.flatten(0, 1) + self.spread(self.time(t[:, None]))).tanh()).view(x.shape)


@faulty("sample-leak", "_Denoiser", "samples")
def timestep_of_another_sample(bug):
    model = _Denoiser(lambda rows: rows.repeat(3, 1) if bug else rows.repeat_interleave(3, 0))
    fit(model, lambda _: model(torch.randn(BATCH, 3, WIDTH), torch.rand(BATCH)).square().mean())


@correct("future")
def source_resembles_its_target():
    model = _Translator()
    fit(model, lambda ids: F.cross_entropy(model(ids.T, ids.T[:-1], None, False).flatten(0, 1), ids.T[1:].flatten()))


@correct("samples", "future")
def experts_choose_their_tokens():
    def chosen(x):
        scores, rows = x.flatten(0, 1)[:, 0].sigmoid().topk(20)
        return torch.zeros_like(x).flatten(0, 1).index_add(0, rows, x.flatten(0, 1)[rows] * scores[:, None]).view_as(x)

    fit(Transformer(mlp=Applied(chosen)))
