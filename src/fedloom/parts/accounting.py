"""Epsilon for the Poisson-sampled Gaussian mechanism, by Opacus's accountants, and its inverses."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from fedloom.errors import InputError

History = Sequence[tuple[float, float, int]]
"""Runs of releases: each one's noise multiplier, sampling rate and count."""
_ORDERS = [1 + step / 10 for step in range(1, 100)] + [*range(11, 64), 128, 256, 512]
_WHOLE_ORDERS = [*range(2, 16), 20, 24, 32, 48, 64, 128, 256]
_TIGHT_UP_TO, _MOST_NOISE, _MOST_STEPS = 100, 1e5, 1 << 24


def renyi_epsilon(history: History, delta: float, orders: Sequence[float] = _ORDERS) -> float:
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings():
        # The bound holds at every order, and is only less tight at the ends of their range.
        warnings.filterwarnings("ignore", "Optimal order is the")
        return float(accountant.get_epsilon(delta, alphas=list(orders)))


def rough_epsilon(noise: float, rate: float, steps: int, delta: float) -> float:
    """An upper bound that takes a hundredth of a second."""
    return renyi_epsilon([(noise, rate, steps)], delta, _WHOLE_ORDERS) if steps else 0.0


@lru_cache(maxsize=4096)
def tight_epsilon(noise: float, rate: float, steps: int, delta: float) -> float:
    """By the privacy-loss distribution (Gopi et al., 2021): an upper bound, within about 1%."""
    return _tightened([(noise, rate, steps)], delta, rough_epsilon(noise, rate, steps, delta))


def joint_epsilon(history: History, delta: float, enough: float = 0) -> float:
    """Of runs with different terms. A rough bound is returned if it is at most ``enough``."""
    rough = renyi_epsilon(history, delta, _WHOLE_ORDERS) if history else 0.0
    return rough if 0 < rough <= enough else _tightened(history, delta, rough)


def _tightened(history: History, delta: float, rough: float) -> float:
    from opacus.accountants import PRVAccountant

    if not 0 < rough <= _TIGHT_UP_TO:
        return max(rough, 0.0)
    accountant = PRVAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tight = accountant.get_epsilon(delta, eps_error=max(0.002, 0.004 * rough))
    return min(rough, float(tight))


def noise_for(epsilon: float, spent_at: Callable[[float], float], guess: float = 1.0) -> float:
    """A noise multiplier that spends at most epsilon, and at least 99% of it where it can.

    The logarithms of the two lie nearly on a line, so the secant method takes few steps.
    """
    noise, slope, enough, last = guess, -1.3, math.inf, None
    for _ in range(40):
        if (spent := max(spent_at(noise), 1e-9)) <= epsilon:
            enough = min(enough, noise)
            if spent >= 0.99 * epsilon:
                break
        if last and noise != last[0]:
            slope = min(-0.5, math.log(spent / last[1]) / math.log(noise / last[0]))
        last, factor = (noise, spent), (0.995 * epsilon / spent) ** (1 / slope)
        noise = float(f"{min(_MOST_NOISE, noise * min(max(factor, 0.5), 4)):.4g}")
    if enough == math.inf:
        raise InputError(f"privacy.epsilon: no noise gives as little as {epsilon:g}. Raise it")
    return enough


@lru_cache(maxsize=4096)
def tight_noise(epsilon: float, rate: float, steps: int, delta: float) -> float:
    terms = {"rate": rate, "steps": steps, "delta": delta}
    guess = 0.93 * noise_for(max(epsilon, 0.1), partial(rough_epsilon, **terms))  # type: ignore[arg-type]
    return noise_for(epsilon, lambda noise: tight_epsilon(noise, rate, steps, delta), guess)


@lru_cache(maxsize=4096)
def most_steps(epsilon: float, noise: float, rate: float, delta: float) -> int:
    """That stay within epsilon, to 1%."""
    low, high = 0, 1
    for account in rough_epsilon, tight_epsilon:
        high = max(high, math.ceil(1.5 * low))
        while high < _MOST_STEPS and account(noise, rate, high, delta) <= epsilon:
            low, high = high, 2 * high
        while high - low > max(1, low // 100):
            middle = (low + high) // 2
            within = account(noise, rate, middle, delta) <= epsilon
            low, high = (middle, high) if within else (low, middle)
    return low


def most_rounds(rounds: int, rate: float, clients: int) -> int:
    """The rounds for which a client is drawn. In 99 runs of 100, no client has more."""
    from scipy.stats import binom

    return rounds if rate >= 1 else max(1, int(binom.isf(0.01 / clients, rounds, rate)))
