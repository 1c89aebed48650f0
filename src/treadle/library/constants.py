"""Mathematical constants. In a kernel each takes the float type of what it is used with, at that type's precision."""

import math as _math

E = e = _math.e
PI = pi = _math.pi
HALF_PI = half_pi = _math.pi / 2.0
TAU = tau = _math.tau
PHI = phi = (1.0 + _math.sqrt(5.0)) / 2.0
LN2 = ln2 = _math.log(2.0)
LN10 = ln10 = _math.log(10.0)
LOG2E = log2e = _math.log2(_math.e)
LOG10E = log10e = _math.log10(_math.e)
INF = inf = _math.inf
NAN = nan = _math.nan
