"""The exceptions and the warning that callers may want to catch."""


class UnsupportedProblemError(ValueError):
    """The method cannot handle this problem. The message names one that can."""


class NonFiniteError(ValueError):
    """A function of the model returned NaN, or an infinity where none has a meaning."""


class DivergenceError(NonFiniteError):
    """Paths overflowed, as they do when the step is too long for the drift."""


class ExtinctionError(RuntimeError):
    """Every particle has weight zero."""


class ConvergenceError(RuntimeError):
    """An optimiser or an ODE solver did not converge."""


class GradientError(RuntimeError):
    """`backward` was asked for a derivative that would be wrong. The message names the tensor."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, or belongs to another model or a later release."""


class ReliabilityWarning(UserWarning):
    """The result missed `tol`, or its error bar cannot be trusted."""
