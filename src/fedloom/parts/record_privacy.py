"""Record-level differential privacy: each client trains by DP-SGD (Abadi et al., 2016)."""

from dataclasses import replace
from typing import Any, NoReturn, cast

from fedloom.engine.codec import digest
from fedloom.engine.contract import Context, Fit, InputError, Net, Node, Report, Samples, State
from fedloom.engine.guards import Guard, Output
from fedloom.engine.method import channels_of
from fedloom.parts import accounting
from fedloom.training.order import Order, Sampling, epochs_of, map_tensors, tensors_of

BUDGET = "RecordPrivacy"
"""The key of a node's account in its part state."""
_EXACT = "RecordPrivacy finished"


class Sealed:
    """Samples that a step can count and train on, and cannot read."""

    def __init__(self, samples: Samples, method: str) -> None:
        self.sealed, self._method = samples, method

    def __len__(self) -> int:
        return len(self.sealed)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    def __getitem__(self, which: object) -> NoReturn:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise InputError(
            f"privacy: {self._method} reads its clients' samples outside of training on all of "
            "them, which record-level noise does not cover. Choose a method such as fedavg."
        )


class RecordPrivacy(Guard):
    """What ``[privacy]`` does at the record level. All that a client sends is then computed from
    noisy gradients, so its epsilon holds against everyone, the coordinator included.
    """

    section = "privacy"

    clip: float
    noise: float | None
    epsilon: float | None
    delta: float

    def check(self, context: Context) -> None:
        finishing = [p.label() for p in context.parts if p.overrides("finish") and channels_of([p])]
        if not context.method.needs_network:
            problem = f"the noise is for gradients, and {type(context.method).__name__} has none"
        elif not context.task.per_sample:
            problem = f"it clips each sample's gradient, and a {context.task.name} loss joins many"
        elif context.model.batch_norms:
            problem = "BatchNorm mixes the samples. Use GroupNorm, as with model.group_norm = 4"
        elif altering := [
            p.label() for p in context.parts if p.overrides("data") and not p.section
        ]:
            problem = f"{altering[0]} chooses the samples that are trained on. Remove it"
        elif finishing:
            problem = f"[{finishing[0]}] sends exact statistics of the clients' samples. Remove it"
        else:
            return
        raise InputError(f"privacy: {problem}")

    def data(self, node: Node, samples: Samples) -> Samples:
        if _at_home(node):
            return samples
        return cast(Samples, Sealed(samples, type(node.context.method).__name__))

    def vet(self, node: Node, order: Order[Any]) -> Order[Any]:
        fit, train = order.request, order.train
        if _at_home(node):
            return order
        sealed = cast(Sealed, node.data)
        if not isinstance(fit, Fit) or fit.data is not node.data or fit.ascent:
            sealed.refuse()
        if train.batch_size != node.train.batch_size or train.group_by_length:
            raise InputError(
                "privacy: batches are drawn by Poisson sampling, at one rate for each client. "
                "Remove train.group_by_length, and let the method keep train.batch_size."
            )
        kept = self._kept(node)
        steps = _steps(node, order.train)
        terms = kept["noise"], self.clip, repr(node.context.method)
        # Other inputs get other noise, so a replay gives the same release or an independent one.
        key = node.secret_key("dp-sgd", order.key.digest.hex(), _content(order, terms))
        self._spend(node, kept, steps, key("name").digest.hex())
        sampling = Sampling(kept["rate"], steps, self.clip, kept["noise"])
        return Order(replace(fit, data=sealed.sealed), train, key, sampling)

    def _kept(self, node: Node) -> State:
        if BUDGET in node.part_state:
            return node.part_state[BUDGET]  # type: ignore[no-any-return]
        context, rate = node.context, min(1.0, node.train.batch_size / max(1, len(node.data)))
        kept: State = {"rate": rate, "noise": self.noise, "steps": 0, "round": 0, "in_round": 0}
        if self.epsilon and self.noise:
            kept["allowed"] = accounting.most_steps(self.epsilon, self.noise, rate, self.delta)
        elif self.epsilon:
            count = len(context.clients)
            drawn = 1 if node.role == "server" else (context.cohort_size or count) / count
            rounds = accounting.most_rounds(context.rounds, drawn, count)
            pooled = (
                (context.cohort_size or count) if node.role == "server" and node.train.steps else 1
            )
            kept["allowed"] = steps = max(1, rounds * pooled * _steps(node, node.train))
            kept["noise"] = noise = accounting.tight_noise(self.epsilon, rate, steps, self.delta)
            kept["at_most"] = accounting.tight_epsilon(noise, rate, steps, self.delta)
        node.part_state[BUDGET] = kept
        return kept

    def _spend(self, node: Node, kept: State, steps: int, name: str) -> None:
        """A site counts by its own log, since the coordinator chooses its state."""
        entry = {"fit": name, "steps": steps, "noise": kept["noise"], "rate": kept["rate"]}
        spent, custody = kept["steps"] + steps, node.context.custody
        if custody:
            others = [each for each in custody.log.entries if "fit" in each and each != entry]
            spent = steps + sum(each["steps"] for each in others)
            if any(
                (each["noise"], each["rate"]) != (kept["noise"], kept["rate"]) for each in others
            ):
                raise InputError("privacy: this run began with another noise or batch size")
        if spent > kept.get("allowed", spent):
            raise InputError(
                f"privacy.epsilon: it allows {node.name} {kept['allowed']:,} steps at this noise, "
                f"and this would make {spent:,}. Raise the noise or epsilon, or take fewer steps."
            )
        if custody:
            custody.spend(entry)
        earlier = kept["in_round"] * (kept["round"] == node.overall_round)
        kept.update(steps=spent, round=node.overall_round, in_round=earlier + steps)

    def seal(self, node: Node, output: Output) -> None:
        if _at_home(node):
            node.part_state[_EXACT] = True
            output.logged.clear()
            output.losses.clear()
            if any(message.payload is not None for message, _ in output.messages):
                Sealed(node.data, type(node.context.method).__name__).refuse()
        elif _EXACT in node.part_state:
            raise InputError(
                "privacy: this state was trained without noise, so no round follows it"
            )
        elif node.trained_from is not None:
            output.spent = {key: float(value) for key, value in node.part_state[BUDGET].items()}

    def exhausted(self, net: Net) -> bool:
        tight = [
            name
            for name, own in net.spent.items()
            if "allowed" in own and own["steps"] + own["in_round"] > own["allowed"]
        ]
        return bool(tight) and not set(tight).isdisjoint([*net.cohort(), *net.context.children])

    def report(self, run: Net) -> Report:
        epsilon, every = 0.0, list(run.spent.values())
        by_terms = {(own["noise"], own["rate"], int(own["steps"])): own for own in every}
        bounds = {terms: accounting.rough_epsilon(*terms, self.delta) for terms in by_terms}
        for terms in sorted(bounds, key=bounds.__getitem__, reverse=True):
            if (own := by_terms[terms])["steps"] == own.get("allowed") and "at_most" in own:
                epsilon = max(epsilon, own["at_most"])
            elif bounds[terms] > epsilon:
                epsilon = max(epsilon, accounting.tight_epsilon(*terms, self.delta))
        clients = {
            name: {"noise": own["noise"], "sampling_rate": own["rate"], "steps": int(own["steps"])}
            for name, own in run.spent.items()
        }
        terms_ = {"level": "record", "epsilon": epsilon, "delta": self.delta, "clip": self.clip}
        return Report({"privacy": terms_ | {"clients": clients}})


def _at_home(node: Node) -> bool:
    """After the last round a client may personalise its model in any way, if it sends nothing."""
    return node.stage == "finish" and node.role == "client"


def _steps(node: Node, train: Any) -> int:
    return sum(full + bool(last) for full, last in epochs_of(len(node.data), train, node.model))


def _content(order: Order[Fit], terms: tuple[Any, ...]) -> str:
    fit, tensors = order.request, list[Any]()
    given = map_tensors(tensors.append, dict(fit.given))
    plain = {
        k: repr(v) for k, v in given.items() if isinstance(v, int | float | str | list | tuple)
    }
    rule = getattr(fit.loss, "__qualname__", ""), fit.pull, sorted(fit.trainable or ()), plain
    steps = (fit.optimizer or {}).get("steps", 0)
    every = tensors_of(fit), tensors, rule, steps, order.train.model_dump_json(), terms
    return digest(every)
