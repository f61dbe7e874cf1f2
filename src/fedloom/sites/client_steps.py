"""Which of a method's functions a coordinator may have a site run."""

import inspect
from contextlib import suppress

from fedloom.engine.hooks import is_hook
from fedloom.engine.method import Method, Phase
from fedloom.engine.net import Net
from fedloom.engine.node import Node
from fedloom.engine.parts import Part
from fedloom.engine.world import Clock, World

_HOOKS = {*dir(Method), *dir(Part)}


def is_client_step(world: World, actor: int, name: str, clock: Clock) -> bool:
    """The site plans the round itself. A plan can depend on the server's state, which the site
    lacks, so a step that is not in its plan must at least be written as a client's.
    """
    if actor >= len(world.actors):
        return False
    owner = world.actors[actor]
    function = inspect.getattr_static(type(owner), name, None)
    if not inspect.isfunction(function) or is_hook(name, function):
        return False
    planned = {
        node
        for phase in _plan(world, clock)
        if getattr(phase.step, "__func__", None) is function
        for node in phase.nodes
    }
    if not planned.isdisjoint(world.clients.names):
        return True
    signature = inspect.signature(function)
    if name in _HOOKS or name.startswith("_") or len(signature.parameters) < 2:
        return False
    node = list(signature.parameters.values())[1]
    returns = str(signature.return_annotation)
    return (
        (node.name == "client" or not planned)
        and node.name not in ("server", "edge", "net")
        and node.annotation in (Node, "Node", signature.empty)
        and (signature.return_annotation is signature.empty or _is_steps_result(returns))
    )


def finishes_at_clients(world: World) -> bool:
    phases = _plan(world, Clock("finish", 1, sum(stage.rounds for stage in world.stages)))
    return any(name in world.clients.train for phase in phases for name in phase.nodes)


def _is_steps_result(annotation: str) -> bool:
    return annotation == "None" or "Step" in annotation or "Generator[" in annotation


def _plan(world: World, clock: Clock) -> list[Phase]:
    net, phases = Net(world, clock, None), list[Phase]()
    # With the server's first state in the place of its present one, a plan may fail in any way.
    with suppress(Exception):
        finishing = clock.stage == "finish"
        plan = world.finishing_phases if finishing else world.clock(clock.overall)[1].round
        phases = plan(net)
        for part in world.parts:
            phases = [each for phase in phases for each in part.around(phase, net)]
    return phases
