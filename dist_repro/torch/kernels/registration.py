"""Puts our forms behind torch's own kernels, where they serve only the calls that strict mode refuses."""

from __future__ import annotations

import warnings
from contextlib import ExitStack, suppress
from typing import Any, Callable

import torch

from dist_repro.startup.determinism import assign
from dist_repro.torch import private
from dist_repro.torch.kernels import grid_sampling, losses, max_pooling, padding, refusals, resampling

Kernel = Callable[..., Any]

#: What torch says of an op that it refuses.
_REFUSAL = "does not have a deterministic implementation"

FORMS: dict[str, Kernel] = {
    "_adaptive_avg_pool2d_backward": resampling.adaptive_avg_pool2d_backward,
    "_adaptive_avg_pool3d_backward": resampling.adaptive_avg_pool3d_backward,
    "avg_pool3d_backward": resampling.avg_pool3d_backward,
    "upsample_linear1d_backward": resampling.linear_backward,
    "upsample_bilinear2d_backward": resampling.linear_backward,
    "upsample_trilinear3d_backward": resampling.linear_backward,
    "upsample_bicubic2d_backward": resampling.bicubic_backward,
    "_upsample_bilinear2d_aa_backward": resampling.antialiased_bilinear_backward,
    "_upsample_bicubic2d_aa_backward": resampling.antialiased_bicubic_backward,
    "reflection_pad1d_backward": padding.reflection_backward,
    "replication_pad1d_backward": padding.replication_backward,
    "replication_pad2d_backward": padding.replication_backward,
    "replication_pad3d_backward": padding.replication_backward,
    "adaptive_max_pool2d_backward": max_pooling.adaptive_max_pool2d_backward,
    "adaptive_max_pool3d_backward": max_pooling.adaptive_max_pool3d_backward,
    "max_pool3d_with_indices_backward": max_pooling.max_pool3d_backward,
    "max_unpool2d": max_pooling.max_unpool2d,
    "grid_sampler_2d_backward": grid_sampling.backward,
    "cudnn_grid_sampler_backward": grid_sampling.cudnn_backward,
    "nll_loss2d_forward": losses.nll_loss2d_forward,
    "_ctc_loss_backward": losses.ctc_loss_backward,
    "_ctc_loss_backward.Tensor": losses.ctc_loss_backward,
}
if torch.__version__ < "2.8":
    FORMS["reflection_pad2d_backward"] = padding.reflection_backward

#: torch's kernels for these add with atomics, and it does not always say so.
_SILENT = ("cudnn_grid_sampler_backward", "adaptive_max_pool3d_backward")
_REFUSED_ON_A_CPU_TOO = ("max_unpool2d", "max_unpool3d", "put_")


def install(undo: ExitStack) -> None:
    """Register the forms, and the errors for ops that have none, until `undo` closes. This does not start CUDA."""
    libraries = [torch.library.Library("aten", "IMPL")]
    undo.callback(libraries.clear)  # a library's kernels go with it
    for name in (*FORMS, *refusals.REFUSED):
        for key in ("CUDA", "CPU") if name in _REFUSED_ON_A_CPU_TOO else ("CUDA",):
            register(libraries[0], name, key)
    _let_the_compiler_unpool(undo)


def register(library: torch.library.Library, name: str, key: str) -> None:
    own = private.own_kernel(name, key)
    if own is None and name not in FORMS and (key == "CPU" or torch.backends.cuda.is_built()):
        return  # older torch's kernel would be lost, also for the calls that it accepts
    kernel = _behind(own, FORMS.get(name) or refusals.refuser(name), key.lower(), is_silent=name in _SILENT)
    # Older torch raises if the script has registered a kernel of its own, which then stays.
    with warnings.catch_warnings(), suppress(RuntimeError):
        warnings.simplefilter("ignore")  # torch warns that a kernel is being replaced
        library.impl(name, kernel, key)


def _behind(own: Kernel | None, form: Kernel, device: str, *, is_silent: bool) -> Kernel:
    """Return a kernel that calls the form only if torch's own kernel refuses.

    torch is asked each time, because its answer may depend on the arguments. It refuses before it launches anything.
    """

    def kernel(first: torch.Tensor, *arguments: object, **options: object) -> object:
        varies = is_silent and torch.are_deterministic_algorithms_enabled()
        if own is not None and first.device.type == device and not varies:
            try:
                return own(first, *arguments, **options)
            except RuntimeError as error:
                if _REFUSAL not in str(error):
                    raise
        return form(first, *arguments, **options)

    # After a graph break, torch.compile would trace any Python function that runs, this one included.
    uncompiled: Kernel = torch.compiler.disable(kernel)
    return uncompiled


def _let_the_compiler_unpool(undo: ExitStack) -> None:
    """torch also refuses this op as it traces it. What it then compiles is our form, or a deterministic `index_put`."""
    alerts = private.tracing_alerts()
    alert = alerts.alert_not_deterministic
    assign(undo, alerts, "alert_not_deterministic", lambda caller: "max_unpooling2d" in caller or alert(caller))
