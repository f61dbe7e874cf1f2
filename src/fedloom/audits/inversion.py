"""Gradient inversion (Geiping et al., 2020): search for samples that explain what a client sent."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedloom.audits.replay import overhear
from fedloom.data.samples import Samples
from fedloom.engine.channels import Message
from fedloom.engine.rounds import Progress
from fedloom.engine.world import World
from fedloom.training.bound import Batch, BoundModel, Call, Noise
from fedloom.training.order import trainable_names
from fedloom.training.reference import head_of
from fedloom.training.requests import Fit
from fedloom.weights import Weights

VISIBLE = 3.0
"""Decibels by which a reconstruction must be nearer to the client's samples than to strangers'."""
_GUESSES, _MOST_COMPARED, _SMOOTHNESS = 4, 1000, 0.02


@dataclass(frozen=True)
class _Target:
    """The attacker is given all but the samples: the loss, its labels, and the private weights."""

    fit: Fit
    direction: Weights
    """What the gradient is taken to be: the opposite of the change that was sent."""


def invert(world: World, progress: Progress, client: str, steps: int) -> dict[str, Any]:
    data = world.samples(world.clients.train, client)
    first, rows = data[:1], world.clients.train[client][:1]
    if not (isinstance(first.x, Tensor) and first.x.is_floating_point()):
        return {
            "verdict": "Gradient inversion was not tried: it needs one tensor of floats as input."
        }
    alone = replace(world.clients, train={**world.clients.train, client: rows})
    usual, single = (
        overhear(replace(world, clients=c), progress, client) for c in (world.clients, alone)
    )
    kind = "masked upload" if usual.sums else "message"
    sent = {
        f"The run's {kind}": _target(world, usual.messages, usual.fits),
        f"Its {kind}, from one sample": _target(world, single.messages, single.fits),
        "Its cohort's sum": _target(world, usual.sums, usual.fits),
    }
    if not any(sent.values()):
        return {
            "verdict": "The clients send no weights and no updates: there is no gradient to invert."
        }
    plain = Fit(world.model.initial, first)
    control = _Target(plain, _gradient(world, world.model.build(), plain, first.x, first.y))
    targets = {"Control: a FedSGD gradient": control} | {k: t for k, t in sent.items() if t}
    attacks = [{"name": name} | _attack(world, each, steps) for name, each in targets.items()]
    if not attacks[0]["recovered"]:
        verdict = "Gradient inversion is inconclusive: it did not even recover the control."
    elif leaky := [attack["name"].lower() for attack in attacks[1:] if attack["recovered"]]:
        verdict = (
            f"Gradient inversion recovered the control, and a sample from: {'; '.join(leaky)}."
        )
    else:
        verdict = "Gradient inversion recovered the control, and nothing from the run's messages."
    return {"verdict": verdict, "client": client, "attacks": attacks}


def _target(world: World, messages: list[Message], fits: list[Fit]) -> _Target | None:
    for message in messages:
        for fit in fits if message.channel.form != "other" else ():
            sent = _tensors(message.payload).only(trainable_names(fit, world.model))
            change = sent if message.channel.form == "update" else sent - fit.weights
            if any(tensor.any() for tensor in change.values()):
                return _Target(fit, -change.map(Tensor.detach))
    return None


def _tensors(payload: Any) -> Weights:
    return Weights(payload) if isinstance(payload, dict) else Weights()


def _attack(world: World, target: _Target, steps: int) -> dict[str, Any]:
    data, network = target.fit.data[:_MOST_COMPARED], world.model.build()
    labels, truth = data[:_GUESSES].y, data.x
    strangers = Samples.of(world.dataset.test, world.dataset.schema).shuffled(world.key("audit"))
    others = strangers[:_MOST_COMPARED].x
    low, high = float(others.min()), float(others.max())
    noise = torch.rand(truth[:_GUESSES].shape, generator=world.key("guess").torch())
    guess = (low + (high - low) * (0.4 + 0.2 * noise)).requires_grad_()
    optimizer = torch.optim.Adam([guess], lr=0.1 * (high - low))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    wanted = _unit(target.direction)
    for _ in range(steps):
        found = _gradient(world, network, target.fit, guess, labels, target.direction)
        cost = 1 - _unit(found) @ wanted
        for axis in range(2, guess.ndim):
            cost = cost + _SMOOTHNESS * guess.diff(dim=axis).abs().nanmean() / (high - low)
        guess.grad = torch.autograd.grad(cost, guess)[0].nan_to_num().sign()
        optimizer.step()
        schedule.step()
        guess.data.clamp_(low, high)
    # Among many samples one is near by luck, so the strangers come in sets of the same size.
    ours = psnr(guess.detach(), truth, high - low)
    sets = psnr(guess.detach(), others, high - low).split(len(truth), 1)
    chance = torch.stack([each.max() for each in sets]).quantile(0.95)
    return {
        "samples": len(target.fit.data),
        "psnr": float(ours.max()),
        "chance_psnr": float(chance),
        "recovered": bool(ours.max() >= chance + VISIBLE),
        "guess": guess.detach()[ours.amax(1).argmax()].tolist(),
        "nearest": truth[ours.amax(0).argmax()].tolist(),
    }


def psnr(guesses: Tensor, samples: Tensor, reach: float) -> Tensor:
    """Peak signal-to-noise ratios in decibels, with a row for each guess."""
    distances = torch.cdist(guesses.flatten(1).double(), samples.flatten(1).double())
    error = distances.square() / math.prod(samples.shape[1:]) / (reach or 1) ** 2
    return -10 * error.clamp(min=1e-10).log10()


def _unit(weights: Weights) -> Tensor:
    flat = torch.cat([tensor.flatten() for tensor in weights.values()]).double()
    return flat / flat.norm().clamp(min=1e-100)  # type: ignore[no-any-return]


def _gradient(
    world: World, network: nn.Module, fit: Fit, x: Tensor, y: Tensor, like: Weights | None = None
) -> Weights:
    """With ``like``, the gradient of its names, which can itself be differentiated."""
    names = list(like or world.model.parameters)
    weights = Weights(fit.weights)
    weights |= {name: weights[name].detach().requires_grad_() for name in names}
    model = BoundModel(weights, partial(_run, world, network, weights))
    batch = Batch(x, y, Noise(world.key("audit"), x.device))
    if fit.loss is None:
        loss = world.dataset.task.loss(model(x), y)
    else:
        loss = fit.loss(model, batch, **fit.given)
    found = torch.autograd.grad(
        loss, [weights[n] for n in names], create_graph=like is not None, materialize_grads=True
    )
    return Weights(zip(names, found, strict=True))


def _run(world: World, network: nn.Module, weights: Weights, call: Call, inputs: Any) -> Any:
    prefix, features = f"{call.part}." * bool(call.part), list[Tensor]()
    own = {
        name.removeprefix(prefix): tensor
        for name, tensor in (weights | call.replaced).only(world.model.initial).items()
        if name.startswith(prefix)
    }
    if not call.features:
        return functional_call(network.get_submodule(call.part), own, inputs)
    head = network.get_submodule(head_of(world.model))
    with head.register_forward_pre_hook(lambda _, x: features.append(x[0])):
        return functional_call(network.get_submodule(call.part), own, inputs), features[-1]
