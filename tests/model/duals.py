"""Dual numbers with several infinitesimals, for derivatives that nest."""

import math
from dataclasses import dataclass

REAL = frozenset()


@dataclass(eq=False)
class Infinitesimal:
    """Its square is zero. One for a gradient has a vector of coefficients, with an entry for each input.

    No program differentiates a gradient in reverse mode, so the product of two such is dropped as well.
    """

    is_gradient: bool


class Dual:
    def __init__(self, terms):
        self.terms = terms  # From a set of infinitesimals to the coefficient of their product.

    @staticmethod
    def of(number):
        return number if isinstance(number, Dual) else Dual({REAL: float(number)})

    @property
    def value(self):
        return self.terms.get(REAL, 0.0)

    def __add__(self, other):
        terms = dict(self.terms)
        for factors, coefficient in Dual.of(other).terms.items():
            terms[factors] = terms.get(factors, 0.0) + coefficient
        return Dual(terms)

    def __mul__(self, other):
        if not isinstance(other, Dual):
            return Dual({factors: coefficient * other for factors, coefficient in self.terms.items()})
        terms = {}
        for left, x in self.terms.items():
            for right, y in other.terms.items():
                factors = left | right
                if left.isdisjoint(right) and sum(each.is_gradient for each in factors) < 2:
                    terms[factors] = terms.get(factors, 0.0) + x * y
        return Dual(terms)

    __radd__ = __add__

    def without(self, infinitesimals):
        if not infinitesimals:
            return self
        return Dual({factors: x for factors, x in self.terms.items() if factors.isdisjoint(infinitesimals)})

    def only(self, infinitesimals):
        """The terms that `without` drops."""
        return Dual({factors: x for factors, x in self.terms.items() if not factors.isdisjoint(infinitesimals)})

    def derivative(self, infinitesimal):
        return Dual({factors - {infinitesimal}: x for factors, x in self.terms.items() if infinitesimal in factors})

    def entry(self, position):
        """One entry of a gradient."""
        return Dual({factors: x[position] for factors, x in self.terms.items()})


def perturbation(infinitesimal, coefficient):
    return Dual({frozenset([infinitesimal]): coefficient})


def sin(x):
    """Taylor's series, which ends since a power of the infinitesimal part vanishes."""
    small = Dual({factors: coefficient for factors, coefficient in x.terms.items() if factors})
    result, power, order = Dual.of(math.sin(x.value)), small, 1
    while power.terms:
        result += power * (math.sin(x.value + order * math.pi / 2) / math.factorial(order))
        power, order = power * small, order + 1
    return result
