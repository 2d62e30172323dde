"""Correct trainings with several losses, models or backward passes, whose gradients could be mistaken for lost."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tiny_parts import (
    BATCH,
    CLASSES,
    FEATURES,
    STEPS,
    WIDTH,
    LanguageModel,
    adamw,
    batches,
    classifier,
    loss_of,
    token_batches,
    update,
    windows,
)

NOISE = 3


def _network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, outputs))


def _gan():
    return nn.ModuleDict({"generator": _network(NOISE, FEATURES), "critic": _network(FEATURES, 1)})


def _judged_as(label, logits):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


def _frozen_copy(model):
    return copy.deepcopy(model).requires_grad_(False)


def _input_gradient_norms(critic, samples):
    samples = samples.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(critic(samples).sum(), samples, create_graph=True)
    return gradient.norm(dim=1)


def gan(options):
    """The generator's loss leaves gradients in the critic, which are thrown away before the critic's next turn."""
    model = _gan()
    for_generator, for_critic = adamw(model.generator), adamw(model.critic)
    for real, _ in batches():
        fake = model.generator(torch.randn(BATCH, NOISE))
        for_critic.zero_grad()
        _judged_as(1.0, model.critic(real)).backward()
        _judged_as(0.0, model.critic(fake.detach())).backward()
        for_critic.step()
        for_generator.zero_grad()
        _judged_as(1.0, model.critic(fake)).backward()
        for_generator.step()
    return model


def gan_with_toggled_critic(options):
    """The critic is frozen during the generator's turn, and gradients are zeroed in place."""
    model = _gan()
    for_generator, for_critic = adamw(model.generator), adamw(model.critic)
    for real, _ in batches():
        fake = model.generator(torch.randn(BATCH, NOISE))
        model.critic.requires_grad_(False)
        _judged_as(1.0, model.critic(fake)).backward()
        for_generator.step()
        model.critic.requires_grad_(True)
        (_judged_as(1.0, model.critic(real)) + _judged_as(0.0, model.critic(fake.detach()))).backward()
        for_critic.step()
        model.zero_grad(set_to_none=False)
    return model


def gan_with_lazy_regularisation(options):
    """Every third step adds a backward pass for the R1 penalty, weighted up to make good the steps without."""
    model = _gan()
    for_generator, for_critic = adamw(model.generator), adamw(model.critic)
    interval = 3
    for step, (real, _) in enumerate(batches()):
        fake = model.generator(torch.randn(BATCH, NOISE))
        for_critic.zero_grad()
        (_judged_as(1.0, model.critic(real)) + _judged_as(0.0, model.critic(fake.detach()))).backward()
        if step % interval == interval - 1:
            (interval * _input_gradient_norms(model.critic, real).square().mean()).backward()
        for_critic.step()
        _judged_as(1.0, model.critic(fake)).backward()
        update(for_generator)
    return model


def wgan_with_weight_clipping(options):
    """The critic's weights are clamped after each of its updates, and it takes two for each of the generator's."""
    model = _gan()
    for_generator = torch.optim.RMSprop(model.generator.parameters(), lr=1e-2)
    for_critic = torch.optim.RMSprop(model.critic.parameters(), lr=1e-2)
    for window in windows(batches(), 2):
        for real, _ in window:
            fake = model.generator(torch.randn(BATCH, NOISE)).detach()
            for_critic.zero_grad()
            (model.critic(fake).mean() - model.critic(real).mean()).backward()
            for_critic.step()
            for weight in model.critic.parameters():
                weight.data.clamp_(-0.2, 0.2)
        (-model.critic(model.generator(torch.randn(BATCH, NOISE))).mean()).backward()
        update(for_generator)
    return model


def gradient_penalty(options):
    """The loss holds a gradient, so autograd runs once inside the forward pass and once through it."""
    model = classifier()
    optimizer = adamw(model)
    for batch in batches():
        penalty = (_input_gradient_norms(model, batch[0]) - 1).square().mean()
        (loss_of(model, batch) + penalty).backward()
        update(optimizer)
    return model


def clamped_logit_scale(options):
    """Two towers learn a contrastive loss, as in CLIP, and its learned temperature is clamped after each update."""
    model = nn.ModuleDict({"image": _network(FEATURES, WIDTH), "text": nn.Embedding(CLASSES, WIDTH)})
    limit = 2.0
    model.logit_scale = nn.Parameter(torch.tensor(limit))
    optimizer = adamw(model)
    for images, texts in batches():
        similarity = F.normalize(model.image(images)) @ F.normalize(model.text(texts)).T
        logits = model.logit_scale.exp() * similarity
        pairs = torch.arange(BATCH)
        ((F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2).backward()
        update(optimizer)
        with torch.no_grad():
            model.logit_scale.clamp_(limit - 0.015, limit)
    return model


def sharpness_aware(options):
    """SAM climbs along a first gradient, takes a second one there, climbs back and updates with the second."""
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in batches():
        loss_of(model, batch).backward()
        norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        climbs = {weight: 0.05 * weight.grad / norm for weight in model.parameters()}
        optimizer.zero_grad()
        for weight, climb in climbs.items():
            weight.data.add_(climb)
        loss_of(model, batch).backward()
        for weight, climb in climbs.items():
            weight.data.sub_(climb)
        update(optimizer)
    return model


def adversarial_examples(options):
    """FGSM runs a backward pass for the input's gradient alone, and throws the weights' gradients away."""
    model = classifier()
    optimizer = adamw(model)
    for features, classes in batches():
        loss_of(model, (features.requires_grad_(), classes)).backward()
        optimizer.zero_grad()
        perturbed = features.detach() + 0.1 * features.grad.sign()
        loss_of(model, (perturbed, classes)).backward()
        update(optimizer)
    return model


def maml(options):
    """An inner step on each task makes temporary weights, and the outer loss is differentiated through it."""
    model = classifier()
    optimizer = adamw(model)
    weights = dict(model.named_parameters())
    for support, (features, classes) in windows(batches(2 * STEPS), 2):
        gradients = torch.autograd.grad(loss_of(model, support), list(weights.values()), create_graph=True)
        adapted = {name: weights[name] - 0.1 * gradient for name, gradient in zip(weights, gradients, strict=True)}
        F.cross_entropy(torch.func.functional_call(model, adapted, features), classes).backward()
        update(optimizer)
    return model


def reptile(options):
    """After the steps on each task, the weights are moved halfway back to where the task began."""
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for task in windows(batches(), 2):
        start = copy.deepcopy(model.state_dict())
        for batch in task:
            loss_of(model, batch).backward()
            update(optimizer)
        model.load_state_dict({name: end.lerp(start[name], 0.5) for name, end in model.state_dict().items()})
    return model


def projected_gradients(options):
    """PCGrad takes each task's gradient apart, removes what conflicts, and hands the optimizer the sum."""
    model = classifier()
    optimizer = adamw(model)
    weights = list(model.parameters())

    def gradient_on(batch):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        return torch.cat([weight.grad.flatten() for weight in weights])

    def without_conflict(gradient, other):
        return gradient - gradient.dot(other).clamp(max=0) / other.dot(other) * other

    for tasks in windows(batches(2 * STEPS), 2):
        first, second = map(gradient_on, tasks)
        merged = without_conflict(first, second) + without_conflict(second, first)
        for weight, piece in zip(weights, merged.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = piece.view_as(weight)
        optimizer.step()
    return model


def two_losses_on_one_graph(options):
    """An auxiliary loss gets a backward pass of its own in the first steps, and then is dropped."""
    model = classifier()
    optimizer = adamw(model)
    for step, (features, classes) in enumerate(batches()):
        logits = model(features)
        if step < 4:
            (0.01 * logits.logsumexp(dim=-1).square().mean()).backward(retain_graph=True)
        F.cross_entropy(logits, classes).backward()
        update(optimizer)
    return model


def distillation(options):
    """The student starts as a copy of its frozen teacher, and both are parts of one module."""
    student = classifier()
    model = nn.ModuleDict({"student": student, "teacher": _frozen_copy(student)})
    optimizer = adamw(student)
    for features, classes in batches():
        logits = student(features)
        imitation = F.kl_div(logits.log_softmax(-1), model.teacher(features).softmax(-1), reduction="batchmean")
        (F.cross_entropy(logits, classes) + imitation).backward()
        update(optimizer)
    return model


def moving_average_target(options):
    """BYOL's target starts as a copy of the online network, and follows it with no gradient."""
    online = _network(FEATURES, WIDTH)
    model = nn.ModuleDict({"online": online, "predictor": nn.Linear(WIDTH, WIDTH), "target": _frozen_copy(online)})
    optimizer = adamw(model)
    for features, _ in batches():
        first_view, second_view = features + 0.1 * torch.randn(2, BATCH, FEATURES)
        similarity = F.cosine_similarity(model.predictor(online(first_view)), model.target(second_view))
        (-similarity.mean()).backward()
        update(optimizer)
        for following, leading in zip(model.target.parameters(), online.parameters(), strict=True):
            following.lerp_(leading.detach(), 0.1)
    return model


def q_learning(options):
    """DQN's target network is not frozen, only run without gradients, and is overwritten every third step."""
    model = classifier()
    target = copy.deepcopy(model)
    optimizer = adamw(model)
    for step, (states, actions) in enumerate(batches()):
        with torch.no_grad():
            returns = states[:, 0] + 0.9 * target(states.roll(1, dims=1)).amax(dim=1)
        F.smooth_l1_loss(model(states)[torch.arange(BATCH), actions], returns).backward()
        update(optimizer)
        if step % 3 == 2:
            target.load_state_dict(model.state_dict())
    return model


def preference_optimization(options):
    """DPO compares the policy with a reference model, which starts as its copy and never moves."""
    model = LanguageModel()
    reference = _frozen_copy(model).eval()
    optimizer = adamw(model)

    def log_ratio(batch):
        per_token = loss_of(reference, batch, reduction="none") - loss_of(model, batch, reduction="none")
        return per_token.view(BATCH, -1).sum(dim=1)

    for chosen, rejected in windows(token_batches(2 * STEPS), 2):
        (-F.logsigmoid(0.1 * (log_ratio(chosen) - log_ratio(rejected))).mean()).backward()
        update(optimizer)
    return model


def policy_gradient(options):
    """PPO samples from a copy of the policy, refreshes it for each rollout, and takes two steps on the same data."""
    model = classifier()
    sampler = _frozen_copy(model)
    optimizer = adamw(model)
    for states, best_actions in batches(STEPS // 2):
        sampler.load_state_dict(model.state_dict())
        sampled_from = torch.distributions.Categorical(logits=sampler(states))
        actions = sampled_from.sample()
        advantages = (actions == best_actions).float() - 1 / CLASSES
        for _ in range(2):
            policy = torch.distributions.Categorical(logits=model(states))
            ratio = (policy.log_prob(actions) - sampled_from.log_prob(actions)).exp()
            (-torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()).backward()
            update(optimizer)
    return model
