"""The kinds of layer that become 8-bit. Each is one rule in one file, and `_rule` says how."""

from ._rule import Operation, Rule, Unsupported, WeightedRule
from .activation import ActivationRule
from .adaptive_pool import AdaptivePoolRule
from .add import AddRule
from .avg_pool import AvgPoolRule
from .cat import CatRule
from .contiguous import ContiguousRule
from .conv1d import Conv1dRule
from .convolution import ConvolutionRule
from .flatten import FlattenRule
from .gate import GateRule
from .layer_norm import LayerNormRule
from .linear import LinearRule
from .max_pool import MaxPoolRule
from .pad import PadRule
from .scaling import ScalingRule
from .shuffle import ShuffleRule
from .split import SplitRule
from .transposed import TransposedRule
from .upsample import UpsampleRule

__all__ = ["RULES", "Operation", "Rule", "Unsupported", "WeightedRule"]

# Where two rules read one function, the earlier is tried first.
RULES: dict[str, Rule] = {
    rule.kind: rule
    for rule in (
        *(ConvolutionRule(), TransposedRule(), LinearRule(), ScalingRule(), ActivationRule()),
        *(AddRule(), CatRule(), MaxPoolRule(), AvgPoolRule(), AdaptivePoolRule()),
        *(UpsampleRule(), PadRule(), FlattenRule(), Conv1dRule(), GateRule(), SplitRule()),
        *(ShuffleRule(), ContiguousRule(), LayerNormRule()),
    )
}
