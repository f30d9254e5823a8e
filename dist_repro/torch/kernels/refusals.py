"""The error for an op that torch refuses and that has no form of ours. torch's own names only a kernel."""

from __future__ import annotations

import gc
from typing import Callable, NamedTuple, NoReturn

import torch

from dist_repro.errors import ReproError
from dist_repro.torch import private


class RefusedOperation(ReproError, RuntimeError):
    """It is a `RuntimeError` too, as the error that it replaces."""


class Refused(NamedTuple):
    #: As the user's code spells it. A name that starts with `nn.` is a class of layers.
    what: str
    instead: str


_SCATTERED_PRODUCT = Refused('scatter_reduce(reduce="prod")', 'Add up logarithms with reduce="sum"')
_INDEX_REDUCE = Refused("index_reduce", "Use scatter_reduce or index_add")
_MEDIAN = "Use sort, and take the middle"

REFUSED = {
    "fractional_max_pool2d_backward": Refused("nn.FractionalMaxPool2d", "Use nn.AdaptiveMaxPool2d"),
    "fractional_max_pool3d_backward": Refused("nn.FractionalMaxPool3d", "Use nn.AdaptiveMaxPool3d"),
    "max_unpool3d": Refused("nn.MaxUnpool3d", "Use nn.Upsample or nn.ConvTranspose3d, or scatter_ by the indices"),
    "reflection_pad3d_backward": Refused(
        "nn.ReflectionPad3d (or any reflected padding in 3-D)", "Use nn.ReplicationPad3d, or pad with zeros"
    ),
    "_embedding_bag_dense_backward": Refused(
        'nn.EmbeddingBag with mode="max"', 'Use mode="mean" or "sum", or nn.Embedding and then amax'
    ),
    "grid_sampler_3d_backward": Refused("grid_sample of a volume", "Sample each of its slices in 2-D"),
    "put_": Refused("put_", "Use index_put_ on a flat view"),
    "index_reduce": _INDEX_REDUCE,
    "index_reduce_": _INDEX_REDUCE,
    "scatter_reduce.two": _SCATTERED_PRODUCT,
    "scatter_reduce_.two": _SCATTERED_PRODUCT,
    "histc": Refused("histc", "Use bucketize and then bincount"),
    "bincount": Refused("bincount with weights", "Use index_add_"),
    "median.dim": Refused("median along a dimension", _MEDIAN),
    "nanmedian.dim": Refused("nanmedian along a dimension", _MEDIAN),
}


def refuser(name: str) -> Callable[..., NoReturn]:
    what, instead = REFUSED[name]

    def refuse(*_: object, **__: object) -> NoReturn:
        places = _places(getattr(torch.nn, what.split()[0].removeprefix("nn."))) if what.startswith("nn.") else []
        found = f" Such a layer is at {', '.join(places[:4])}." if places else ""
        on_host = "" if name in ("max_unpool3d", "put_") else ", or move its input to the CPU"
        raise RefusedOperation(
            f"{what} does not have a deterministic implementation on this device (aten::{name}), so its results would "
            f"differ from run to run.{found} {instead}{on_host}. To give up exactness, pass deterministic='warn' to "
            "dist_repro.init()."
        )

    return refuse


def _places(kind: type[torch.nn.Module]) -> list[str]:
    """The paths of such layers in the live models. A backward pass has no frame that would show the layer."""
    gc.collect()
    modules = [
        one for one in gc.get_objects() if issubclass(type(one), torch.nn.Module) and private.is_initialized(one)
    ]
    inner = {id(child) for module in modules for child in module.children()}
    return sorted(
        {
            path
            for model in modules
            if id(model) not in inner
            for path, layer in model.named_modules(prefix=type(model).__name__)
            if isinstance(layer, kind) and layer is not model
        }
    )
