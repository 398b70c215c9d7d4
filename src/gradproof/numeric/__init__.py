"""Numeric checks: is it round-off, is the gradient right, and what depends on what?"""

from gradproof.numeric.comparison.verdict import compare
from gradproof.numeric.dependence.maps import influence
from gradproof.numeric.results import Comparison, Influence, Verification
from gradproof.numeric.verification.verdict import verify

__all__ = ["Comparison", "Influence", "Verification", "compare", "influence", "verify"]
