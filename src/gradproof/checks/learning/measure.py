"""The checks that this folder adds to a watch."""

from gradproof.checks.learning.measure_checkpoints import Checkpoints
from gradproof.checks.learning.measure_history import LossAndRate
from gradproof.checks.learning.measure_layers import LayerStates
from gradproof.checks.learning.measure_losses import LossArguments, StaleGraphs
from gradproof.checks.learning.measure_modes import NoisyMeasurements, TrainingInEvalMode

CHECKS = [
    LossAndRate,
    LossArguments,
    StaleGraphs,
    LayerStates,
    TrainingInEvalMode,
    NoisyMeasurements,
    Checkpoints,
]
