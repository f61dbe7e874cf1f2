"""Who masks with whom: all with all, or in a large cohort a Harary graph in a random order."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fedloom.keys import Key

COLLUDING = 0.05
"""The share of a cohort that may side with the coordinator, for which a sparse graph is sized."""
_COMPLETE_UP_TO = 50
_INSECURE, _LOST = 2.0**-40, 1e-3
"""The chances that a sum is exposed, and that it is lost when as many drop out as may."""


class Sizes(NamedTuple):
    neighbours: int
    shares: int
    """That rebuild a key. A client and its neighbours hold one each, and this is over half of them,
    so no two requests can both be answered by enough."""


@lru_cache(maxsize=256)
def sizes(clients: int, survivors: int) -> Sizes:
    """The fewest neighbours that are safe while at least ``survivors`` stay (Bell et al., 2020)."""
    others, gone, colluding = clients - 1, clients - survivors, math.ceil(COLLUDING * clients)
    for degree in range(4, others, 2) if clients > _COMPLETE_UP_TO else ():
        shares, half = degree // 2 + 1, degree // 2
        # Honest survivors are cut apart only by half a neighbourhood of the others in a row.
        cut = _at_least(half, half, gone + colluding, clients)
        exposed = _at_least(shares, degree, colluding, others)
        if clients * (cut + exposed) > _INSECURE:
            continue
        if clients * _at_least(degree - shares + 1, degree, gone, others) <= _LOST:
            return Sizes(degree, shares)
    return Sizes(others, survivors)


def _at_least(least: int, drawn: int, marked: int, among: int) -> float:
    from scipy.stats import hypergeom

    return float(hypergeom.sf(least - 1, among, min(marked, among), drawn))


def holders(names: Sequence[str], neighbours: int, key: Key) -> dict[str, list[str]]:
    """Each client with its neighbours, in order of name."""
    if neighbours == len(names) - 1:
        return dict.fromkeys(names, sorted(names))
    ring, reach = [names[n] for n in key.numpy().permutation(len(names))], neighbours // 2
    return {
        name: sorted(ring[(place + step) % len(ring)] for step in range(-reach, reach + 1))
        for place, name in enumerate(ring)
    }
