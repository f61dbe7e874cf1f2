"""A network as methods see it: starting weights, and which names are what."""

import operator
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedloom.data.fields import Fields
from fedloom.data.schema import Schema
from fedloom.errors import InputError
from fedloom.keys import Key, seeded
from fedloom.models.base import base_tensors, is_pretrained
from fedloom.models.copying import copied, register, tensor_hooks
from fedloom.models.frozen import FrozenStorage, unchanged_names
from fedloom.models.ids import example_ids, lookups
from fedloom.models.lora import factors_of
from fedloom.models.signature import Adapted, adapt, own_call, unpacked
from fedloom.models.state import generator_states, tensors_by_name
from fedloom.settings import suggest
from fedloom.tasks.task import EXAMPLE_TOKENS, Task
from fedloom.weights import Weights

_CPU = torch.device("cpu")


class Model:
    """The run's network.

    Its weights are its parameters and its floating-point buffers. Integer buffers, such as
    BatchNorm's counters, are no part of them: they never travel and are never averaged. Nor are
    buffers that hold infinities, such as attention masks.
    """

    def __init__(
        self,
        module: nn.Module,
        shape: tuple[int, ...],
        outputs: int,
        head: str | None = None,
        task: Task | None = None,
        schema: Schema | None = None,
    ) -> None:
        self.shape, self.outputs = shape, outputs
        self._schema = schema or Schema()
        self.notes: list[str] = []
        """How the module's own output is read."""
        self.pretrained = is_pretrained(module)
        self.heavy = self.pretrained or self._schema.is_text
        """Whether a pass should take few samples at a time."""
        try:
            # A pretrained network is made on the CPU, with its base in the type that was asked for.
            own = copied(module)
            self._template = (own if self.pretrained else own.cpu().float()).eval()
        except Exception as error:
            raise InputError(
                "model: each client needs a copy of it, and copy.deepcopy failed: "
                f"{type(error).__name__}: {error}"
            ) from error
        self._embedded = self._embedding_sizes() if self._schema.fields else {}
        if not isinstance(self._template, Adapted):
            # A pass that only looks must not move the generator that lazy layers draw from.
            with seeded(Key()):
                softmax = task is not None and (task.kernel == "softmax" or bool(task.extent))
                self._adapt(softmax and outputs == 2)
        self.head_layer, trained = self._check_fit(head)
        named, saved = dict(self._template.named_parameters()), self._template.state_dict()
        for name, value in (named | saved).items():
            dense = isinstance(value, Tensor) and value.layout == torch.strided
            if not dense or value.is_complex() or value.is_quantized or name not in saved:
                raise InputError(
                    f"model: '{name}' cannot be saved. A state dict must hold every parameter, and "
                    "nothing but dense tensors of real numbers."
                )
        buffers = {
            name: buffer
            for name, buffer in self._template.named_buffers()
            if buffer.is_floating_point() and name in saved and buffer.isfinite().all()
        }
        self._names = (*named, *buffers)
        self.parameters = tuple(name for name in named if name in trained)
        """The names that training moves by gradients."""
        self.lora = factors_of(named)
        """For each layer that has LoRA factors, their names."""
        self._hold(())
        self.batch_norms = tuple(
            name
            for name, layer in self._template.named_modules()
            if isinstance(layer, _BatchNorm) and f"{name}.running_mean" not in self.base
        )
        """The paths of the BatchNorm layers."""

    def __getstate__(self) -> tuple[Any, ...]:
        """Pickling drops the hooks of tensors."""
        return vars(self), tensor_hooks(self._template)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        vars(self).update(state[0])
        if not tensor_hooks(self._template):
            register(self._template, state[1])

    def _hold(self, frozen: Collection[str]) -> None:
        own = Weights(tensors_by_name(self._template))
        self.base = Weights(base_tensors(self._template))
        """A pretrained base. It is part of `frozen`, but of no state dict and not of `start`."""
        self._storage = FrozenStorage(self._template, {*frozen, *self.base})
        moving = own.only(self._names).without(frozen)
        self.initial = moving.map(lambda t: t.detach().contiguous().clone())
        """The starting weights that training changes, the same on every node."""
        self.buffers = tuple(name for name in moving if not isinstance(own[name], nn.Parameter))
        """The names of running statistics."""
        self.head = self.names_under(self.head_layer) if self.head_layer is not None else ()
        self.body = tuple(name for name in self.initial if name not in self.head)

    def without_frozen(self) -> "Model":
        """This model, with the weights that never change moved from `initial` to `frozen`."""
        trains = self.build().train()
        layers = [each for each in trains.modules() if isinstance(each, _BatchNorm)]
        if all(t.requires_grad for t in trains.parameters()) and all(n.training for n in layers):
            return self
        with seeded(Key()):
            names = unchanged_names(self.build(self.perturbed()), self.probe(2))
        model = object.__new__(Model)
        vars(model).update(vars(self))
        model._hold(names.intersection(self._names))
        return model

    @property
    def frozen(self) -> Weights:
        """The weights that never change. They are read-only, held once, and never sent."""
        return self._storage.weights

    def check_frozen(self, thorough: bool) -> None:
        """Raises `InputError` if something has written to a frozen weight."""
        self._storage.check(thorough)

    @property
    def start(self) -> Weights:
        """All the starting tensors, the frozen ones too, apart from a pretrained base."""
        every = self.initial | self.frozen
        return Weights({name: every[name].contiguous() for name in self._names})

    def layers(self) -> dict[str, nn.Module]:
        """By path, to look at and not to change."""
        return dict(self._template.named_modules())

    def names_under(self, *layers: str) -> tuple[str, ...]:
        """The names of the weights of these layers."""
        prefixes = tuple(f"{layer}." if layer else "" for layer in layers)
        return tuple(name for name in self.initial if name.startswith(prefixes))

    def build(
        self, weights: Mapping[str, Tensor] | None = None, device: torch.device = _CPU
    ) -> nn.Module:
        """A new module in evaluation mode. Names that ``weights`` lacks keep their start.

        It shares the storage of the frozen weights.
        """
        return self._storage.module(weights or {}, device)

    def starting_at(self, weights: Mapping[str, Tensor]) -> "Model":
        model = Model(
            self.build(weights), self.shape, self.outputs, self.head_layer, None, self._schema
        )
        if self.frozen:
            model._hold(tuple(self.frozen))
        return model

    def perturbed(self) -> Weights:
        """Weights near the start, for checks: at the start itself, zeros and ones hide effects."""
        generator, found = Key()("perturbed").torch(), Weights()
        buffers = dict(self._template.named_buffers())
        for name, tensor in self.start.items():
            if not tensor.is_floating_point():
                continue
            noise, size = torch.rand(tensor.shape, generator=generator), tensor.abs().mean()
            # A variance must stay positive.
            found[name] = tensor + (noise if name in buffers else noise - 0.5) * (size or 1) / 4
        return found

    def probe(self, samples: int) -> Any:
        """Random inputs of the right shapes and types."""
        return probe_of(self._schema, samples, self.shape, self._embedded)

    def _embedding_sizes(self) -> dict[str, int]:
        zeros = {
            name: torch.zeros(2, *field.shape, dtype=getattr(torch, field.dtype))
            for name, field in (self._schema.fields or {}).items()
        }
        found = sorted(lookups(self._template, zeros)[0], key=lambda each: -each.allowed.stop)
        return {name: lookup.allowed.stop for lookup in found for name in lookup.inputs}

    @cached_property
    def draws(self) -> bool:
        """Whether a training pass uses a global random generator, as dropout does."""
        with seeded(Key()), torch.no_grad():
            before = generator_states()
            self.build().train()(self.probe(2))
            return generator_states() != before

    @cached_property
    def attends(self) -> bool:
        """Whether it has PyTorch's attention layer, with dropout."""
        layers = self.layers().values()
        return any(isinstance(each, nn.MultiheadAttention) and each.dropout for each in layers)

    @cached_property
    def feature_shape(self) -> tuple[int, ...]:
        """Of one sample's input to the head."""
        network, inputs = self.build(), list[Tensor]()
        head = network.get_submodule(self.head_layer or "")
        head.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
        with seeded(Key()), torch.no_grad():
            network(self.probe(2))
        return tuple(inputs[-1].shape[1:])

    @cached_property
    def ends_in_head(self) -> bool:
        """Whether the logits are the head's output, with nothing done to it."""
        if self.head_layer is None:
            return False
        network, outputs = self.build(), list[Tensor]()
        head = network.get_submodule(self.head_layer)
        head.register_forward_hook(lambda _, x, output: outputs.append(output.clone()))
        with seeded(Key()), torch.no_grad():
            logits = network(self.probe(2))
        return type(head) is nn.Linear and len(outputs) == 1 and torch.equal(logits, outputs[0])

    def _check_fit(self, head: str | None) -> tuple[str | None, set[str]]:
        """Try the network. Returns its head, and the parameters that it trains."""
        network = copied(self._template)
        layers = dict(network.named_modules())
        if head is not None and head not in layers:
            raise InputError(f"model.head: there is no layer '{head}'. {suggest(head, layers)}")
        called: list[str] = []
        heads = (nn.Conv2d, nn.ConvTranspose2d) if self._schema.extent else nn.Linear
        hooks = [
            layer.register_forward_hook(lambda *_, name=name: called.append(name))
            for name, layer in layers.items()
            if isinstance(layer, heads)
        ]
        self._try(network, 2)
        for hook in hooks:
            hook.remove()
        # Lazy layers take their shapes from this pass. Any other effect of it is dropped.
        if _shapes(network) != _shapes(self._template):
            self._template = network
        # A last batch may hold one sample, which an unguarded squeeze() does not survive.
        self._try(copied(self._template), 1)
        self._try(network := copied(self._template).train(), 2)
        trained = {name for name, tensor in network.named_parameters() if tensor.requires_grad}
        return head if head is not None else called[-1] if called else None, trained

    def _adapt(self, takes_one_logit: bool) -> None:
        returned = self._output(copied(self._template), 2, own_call)
        output, form = unpacked(returned), None
        shape = tuple(output.shape) if isinstance(output, Tensor) else None
        extent = self._schema.extent
        if shape == (2,) and self.outputs == 1 and not extent:
            form = "one column"
        elif shape in ((2, *extent), (2, 1, *extent)) and takes_one_logit:
            form = "one logit a pixel" if extent else "one logit"
            self.notes.append(
                "The model gives one logit, which is taken as the log odds of the second class, "
                "and is trained with the binary cross-entropy."
            )
        if output is not returned:
            named = isinstance(returned, Mapping) or hasattr(returned, "logits")
            item = "`logits` are" if named else "first item is"
            if isinstance(returned, Mapping) and "logits" not in returned:
                item = "`out` is"
            self.notes.append(
                f"The model returns a {type(returned).__name__}. Its {item} taken as the output."
            )
        # Some networks return their auxiliary outputs only in training mode.
        elif not isinstance(self._output(copied(self._template).train(), 2, own_call), Tensor):
            self.notes.append("In training, the model returns several outputs. The first is used.")
        if form or self.notes or isinstance(self.probe(1), Mapping):
            adapt(self._template, form or "columns")  # type: ignore[arg-type]

    def _wanted(self, module: nn.Module, samples: int) -> str:
        inputs = self.probe(samples)
        given = f"inputs of shape {(samples, *self.shape)}"
        if isinstance(inputs, Mapping):
            given = "the keyword arguments " + ", ".join(
                f"{name} ({x.dtype}, {tuple(x.shape)})" for name, x in inputs.items()
            )
        elif not inputs.is_floating_point():
            given = f"ids of shape {tuple(inputs.shape)}"
        mode = "in training mode, " * module.training
        return f"model: {mode}it must turn {given} into {self._output_shape(samples)},"

    def _output_shape(self, samples: int) -> tuple[int, ...]:
        if self._schema.task == "language-model":
            return samples, EXAMPLE_TOKENS, self.outputs
        return samples, self.outputs, *self._schema.extent

    def _output(self, module: nn.Module, samples: int, call: Callable[..., Any]) -> Any:
        try:
            with torch.no_grad():
                return call(module, self.probe(samples))
        except Exception as error:
            raise InputError(
                f"{self._wanted(module, samples)} but it failed: {type(error).__name__}: {error}"
            ) from error

    def _try(self, module: nn.Module, samples: int) -> None:
        output = self._output(module, samples, operator.call)
        gave = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        if gave != self._output_shape(samples):
            raise InputError(
                f"{self._wanted(module, samples)} with a logit for each class or a value for "
                f"each target, but it gave {gave}"
            )


def probe_of(
    schema: Schema,
    samples: int,
    sample: tuple[int, ...] | None = None,
    embedded: Mapping[str, int] | None = None,
) -> Any:
    """``sample`` is the shape of one, and ``embedded`` has the embeddings' sizes by field."""
    generator, fields = Key()("probe").torch(), Fields()
    sample = schema.shape or () if sample is None else sample
    if schema.is_text:
        ids = example_ids((samples, EXAMPLE_TOKENS), generator)
        return Fields(input_ids=ids, attention_mask=torch.ones_like(ids))
    for name, field in (schema.fields or {}).items():
        shape, size = (samples, *field.shape), (embedded or {}).get(name)
        if field.dtype == "float32":
            fields[name] = torch.randn(shape, generator=generator)
        elif size:
            fields[name] = example_ids(shape, generator) % size
        else:
            # Such as an attention mask, or a length.
            fields[name] = torch.ones(shape, dtype=getattr(torch, field.dtype))
    if schema.keeps_types:
        return fields or example_ids((samples, *sample), generator)
    return torch.randn(samples, *sample, generator=generator)


def _shapes(module: nn.Module) -> dict[str, object]:
    return {n: nn.parameter.is_lazy(t) or t.shape for n, t in tensors_by_name(module).items()}
