"""Correct trainings of models whose weights start alike, are shared, stand still or change outside the optimizer."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from tiny_parts import (
    BATCH,
    CLASSES,
    FEATURES,
    LENGTH,
    STEPS,
    VOCABULARY,
    WIDTH,
    LanguageModel,
    adamw,
    batches,
    classifier,
    fit,
    loss_of,
    token_batches,
    update,
)


class _Experts(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = nn.ModuleList(experts)
        self.router = nn.Linear(WIDTH, len(experts))

    def forward(self, hidden):
        share, choice = self.router(hidden).softmax(dim=-1).max(dim=-1)
        output = torch.zeros_like(hidden)
        for index in choice.unique().tolist():
            routed = choice == index
            output[routed] = self.experts[index](hidden[routed])
        return output * share.unsqueeze(-1)


def upcycled_experts(options):
    """Every expert starts as a copy of one dense layer, and an expert that is sent no token gets no gradient."""
    dense = nn.Linear(WIDTH, WIDTH)
    model = LanguageModel(_Experts([copy.deepcopy(dense) for _ in range(4)]))
    return fit(model, adamw(model), token_batches())


def transformer_encoder(options):
    """`nn.TransformerEncoder` makes its layers by copying one, so that they all start equal."""
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=2, dim_feedforward=WIDTH, batch_first=True)
    model = LanguageModel(nn.TransformerEncoder(layer, num_layers=2))
    later = nn.Transformer.generate_square_subsequent_mask(LENGTH)
    model.body.register_forward_pre_hook(lambda _, inputs: (*inputs, later))
    return fit(model, adamw(model), token_batches())


class _StateSpaceLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_decay = nn.Parameter(torch.arange(1.0, 5.0).log().repeat(WIDTH, 1))
        self.skip = nn.Parameter(torch.ones(WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        nn.init.eye_(self.mix.weight)

    def forward(self, hidden):
        decay = (-self.log_decay.exp()).exp()
        state = torch.zeros(BATCH, *decay.shape)
        outputs = []
        for position in hidden.unbind(dim=1):
            state = decay * state + position.unsqueeze(-1)
            outputs.append(state.mean(dim=-1))
        return self.mix(torch.stack(outputs, dim=1) + self.skip * hidden)


def initialised_by_formula(options):
    """As in Mamba, each layer's weights start from one formula, which also makes all rows of a weight equal."""
    model = LanguageModel(nn.Sequential(_StateSpaceLayer(), _StateSpaceLayer()))
    return fit(model, adamw(model), token_batches())


def tied_embeddings(options):
    """One weight has two names, and gets a gradient through each."""
    model = LanguageModel()
    model.head.weight = model.embed.weight
    return fit(model, adamw(model), token_batches())


def untied_head(options):
    """The head starts as a copy of the embedding, as when a tied model is untied for fine-tuning."""
    model = LanguageModel()
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
    return fit(model, adamw(model), token_batches())


class _SharedBlock(nn.Module):
    def __init__(self, use_reentrant):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.Tanh())
        self.use_reentrant = use_reentrant

    def forward(self, hidden):
        for _ in range(3):
            hidden = checkpoint(self.block, hidden, use_reentrant=self.use_reentrant)
        return hidden


def shared_block_under_checkpointing(options):
    """One block is used three times under reentrant checkpointing, and another under the newer kind."""
    model = LanguageModel(nn.Sequential(_SharedBlock(use_reentrant=True), _SharedBlock(use_reentrant=False)))
    return fit(model, adamw(model), token_batches())


def truncated_backpropagation(options):
    """An LSTM carries its state from step to step, detached."""
    model = LanguageModel(nn.LSTM(WIDTH, WIDTH, batch_first=True))
    optimizer = adamw(model)
    state = None
    for tokens, targets in token_batches():
        hidden, state = model.body(model.embed(tokens), state)
        loss_of(model.head, (hidden, targets)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        update(optimizer)
        state = tuple(part.detach() for part in state)
    return model


def sparse_embeddings(options):
    """The embedding's gradient is a sparse tensor."""
    model = LanguageModel(sparse=True)
    return fit(model, torch.optim.SGD(model.parameters(), lr=0.1), token_batches())


def max_norm_embeddings(options):
    """The embedding's forward pass shrinks the rows that it looks up, in place."""
    model = LanguageModel(max_norm=1.0)
    return fit(model, adamw(model), token_batches())


class _CausalAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.mask = nn.Parameter(torch.full((LENGTH, LENGTH), -torch.inf).triu(1), requires_grad=False)

    def forward(self, hidden):
        return F.scaled_dot_product_attention(*self.project(hidden).chunk(3, dim=-1), attn_mask=self.mask)


def frozen_mask_of_infinities(options):
    """The causal mask is a frozen parameter that holds -inf, and the optimizer is given it with the rest."""
    model = LanguageModel(nn.Sequential(_CausalAttention(), _CausalAttention()))
    return fit(model, adamw(model), token_batches())


def normalised_convolutions(options):
    """Batch norm's statistics and spectral norm's vectors change in the forward pass."""
    model = nn.Sequential(
        nn.Unflatten(1, (2, 2, 2)),
        nn.Conv2d(2, 4, kernel_size=3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.utils.parametrizations.spectral_norm(nn.Linear(16, CLASSES)),
    )
    return fit(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), batches())


def pruning(options):
    """A layer is pruned halfway through, which renames its weight and masks it from then on."""
    model = classifier()
    optimizer = adamw(model)
    fit(model, optimizer, batches(3))
    prune.l1_unstructured(model[0], "weight", amount=0.5)
    return fit(model, optimizer, batches(3, seed=2))


def only_new_tokens_learn(options):
    """A hook zeroes the gradient of all rows of the embedding but the last ones."""
    model = LanguageModel()
    is_new = torch.arange(VOCABULARY).unsqueeze(1) >= 20
    model.embed.weight.register_hook(lambda gradient: gradient * is_new)
    return fit(model, adamw(model, weight_decay=0.0), token_batches())


def gradual_unfreezing(options):
    """The head trains alone at first. Then the first layer is unfrozen, and joins the optimizer."""
    model = classifier()
    model[0].requires_grad_(False)
    optimizer = adamw(model[-1])
    fit(model, optimizer, batches(3))
    model[0].requires_grad_(True)
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 1e-3})
    return fit(model, optimizer, batches(3, seed=2))


def lora(options):
    """PEFT freezes the model and adds adapters, half of which start at zero. The head trains as a copy of itself."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(LanguageModel(), LoraConfig(r=2, target_modules=["body"], modules_to_save=["head"]))
    return fit(model, adamw(model), token_batches())


def compiled(options):
    """The forward and backward passes are graphs that `torch.compile` traced."""
    model = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.GELU(), nn.Linear(WIDTH, CLASSES))
    return fit(torch.compile(model, backend="aot_eager"), adamw(model), batches())


def _train_and_save(options, dtype):
    model = classifier()
    fit(model, adamw(model), batches())
    if options.save:
        torch.save({name: weight.to(dtype) for name, weight in model.state_dict().items()}, options.save)
    return model


def saves_final_weights(options):
    """The weights are saved after the last step."""
    return _train_and_save(options, torch.float32)


def saves_final_weights_in_bf16(options):
    """The weights are rounded to BF16 for the export."""
    return _train_and_save(options, torch.bfloat16)


def saves_best_weights(options):
    """Early stopping keeps the weights of the step that validated best, which is not the last."""
    model = classifier()
    optimizer = adamw(model)
    ((features, classes),) = batches(1)
    least_error = torch.inf
    for _ in range(STEPS):
        loss_of(model, (features, classes)).backward()
        update(optimizer)
        with torch.no_grad():
            error = loss_of(model, (features, (classes + 1) % CLASSES))
        if options.save and error < least_error:
            least_error = error
            torch.save(model.state_dict(), options.save)
    return model
