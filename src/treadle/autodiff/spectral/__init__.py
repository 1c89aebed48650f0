"""Derivatives through singular value and eigenvalue decompositions.

`rules` differentiates the factors. It divides by the gaps between values, for where two values meet their vectors have
no derivative. Yet ``U * f(S) * transpose(V)`` has one. It holds ``(f(a) - f(b)) / (a - b)``, whose limit depends on the
code that follows the decomposition, so no local rule can find it.

So a thread whose values are close evaluates that code twice more, in float64, at two *neighbours*: matrices on either
side of its own, whose values are apart. Their mean has the right derivatives of every order, to within the square of
their distance. Neighbours follow the thread's own branches, and lend it nothing but derivatives.

`neighbours` chooses them, `evaluation` computes with them, and `splitting` rewrites a program to do so. Start there.
"""
