"""The compiled part of detection: one call scores and learns the closed windows of a source.

`scoring.score_entries` is the entry point. The kernels allocate nothing, and depend only on their
arguments, so replaying the same windows rebuilds the same state.
"""

from isolarm.util.jit import kernel_with

detection_kernel = kernel_with(_nrt=False)
