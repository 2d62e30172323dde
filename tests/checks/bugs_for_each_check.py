"""Further ways to fail the checks that need no baseline. Each training is correct, unless `options.bug` is set."""

import copy

import torch
from torch import nn

from tiny_parts import STEPS, adamw, batches, classifier, fit, loss_of, update, windows


def cleared_between_micro_batches(options):
    """`zero_grad` runs before every micro-batch, so only the last of each step counts."""
    model = classifier()
    optimizer = adamw(model)
    for window in windows(batches(2 * STEPS), 2):
        for batch in window:
            if options.bug:
                optimizer.zero_grad()
            (loss_of(model, batch) / 2).backward()
        update(optimizer)
    return model


def never_cleared(options):
    """`zero_grad` is missing, so each step adds to the gradients of all before it."""
    model = classifier()
    optimizer = adamw(model)
    for batch in batches():
        loss_of(model, batch).backward()
        optimizer.step()
        if not options.bug:
            optimizer.zero_grad()
    return model


def clips_a_used_up_generator(options):
    """The optimizer has used up the generator of parameters that clipping is given."""
    model = classifier()
    weights = model.parameters() if options.bug else list(model.parameters())
    optimizer = torch.optim.AdamW(weights, lr=1e-2)
    for batch in batches():
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(weights, 0.1)
        update(optimizer)
    return model


def clips_before_the_last_backward(options):
    """Only the first of a step's two micro-batches is clipped."""
    model = classifier()
    optimizer = adamw(model)
    for window in windows(batches(2 * STEPS), 2):
        for index, batch in enumerate(window):
            (loss_of(model, batch) / 2).backward()
            if index == (0 if options.bug else 1):
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        update(optimizer)
    return model


def clips_one_layer_of_all_measured(options):
    """The norm is taken of all gradients, but its factor reaches only the last layer."""
    model = classifier()
    optimizer = adamw(model)
    for batch in batches():
        loss_of(model, batch).backward()
        norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        nn.utils.clip_grads_with_norm_((model[-1] if options.bug else model).parameters(), 0.1, norm)
        update(optimizer)
    return model


def averaged_after_clipping(options):
    """The sum of three micro-batches is clipped before it is divided by three, which makes the threshold a third."""
    model = classifier()
    optimizer = adamw(model)
    for window in windows(batches(3 * STEPS), 3):
        for batch in window:
            loss_of(model, batch).backward()
        if options.bug:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for weight in model.parameters():
            weight.grad /= 3
        if not options.bug:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        update(optimizer)
    return model


def weights_put_back(options):
    """A snapshot that was taken before the update is loaded after it, so that no update lasts."""
    model = classifier()
    optimizer = adamw(model)
    for batch in batches():
        loss_of(model, batch).backward()
        snapshot = copy.deepcopy(model.state_dict())
        update(optimizer)
        if options.bug:
            model.load_state_dict(snapshot)
    return model


def saves_before_the_last_update(options):
    """The checkpoint is written ahead of the update, so it lacks the last one."""
    model = classifier()
    optimizer = adamw(model)
    for batch in batches():
        loss_of(model, batch).backward()
        if options.save and options.bug:
            torch.save(model.state_dict(), options.save)
        update(optimizer)
    if options.save and not options.bug:
        torch.save(model.state_dict(), options.save)
    return model


def saves_one_layer_untrained(options):
    """The export takes one layer from the model as it was loaded, and not as it was trained."""
    model = classifier()
    loaded = copy.deepcopy(model[0].state_dict(prefix="0."))
    fit(model, adamw(model), batches())
    if options.save:
        torch.save(model.state_dict() | (loaded if options.bug else {}), options.save)
    return model


def rollouts_from_stale_weights(options):
    """The BF16 copy that actions are sampled from is never refreshed, so all data comes from the first policy."""
    model = classifier()
    sampler = copy.deepcopy(model).bfloat16().requires_grad_(False)
    optimizer = adamw(model)
    for states, best_actions in batches():
        if not options.bug:
            sampler.load_state_dict(model.state_dict())
        actions = torch.distributions.Categorical(logits=sampler(states.bfloat16()).float()).sample()
        rewards = (actions == best_actions).float() - 0.2
        (loss_of(model, (states, actions), reduction="none") * rewards).mean().backward()
        update(optimizer)
    return model
