"""Groups of classes that are taken for one another. The rule is ours."""

from itertools import islice

from torch import Tensor

_NEGLIGIBLE = 0.01
_MOST_CLIQUES = 10_000


def confused_groups(sums: Tensor, threshold: float) -> list[list[int]]:
    """The maximal cliques of the most confused pairs, worst first.

    Row c of ``sums`` is the sum of the softmax vectors of class c's samples.
    """
    import networkx

    shares = sums / sums.sum(1, keepdim=True).clamp(min=1e-12)
    pairs = (shares + shares.T).triu(1)
    if pairs.max() < _NEGLIGIBLE:
        return []
    graph = networkx.Graph((pairs >= threshold * pairs.max()).nonzero().tolist())
    groups = map(sorted, islice(networkx.find_cliques(graph), _MOST_CLIQUES))
    return sorted(groups, key=lambda group: (float(shares.diagonal()[group].mean()), group))
