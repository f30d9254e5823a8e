"""torchvision's models and common Hugging Face ones, each with a function that gives its training loss."""

import importlib
import importlib.util
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch.nn import functional as F

from tests.harness.processes import ROOT

#: Where scripts/test puts it, for the Python of `.venv` only.
_FOLDER = ROOT / Path(sys.prefix).name / "torchvision"


def has_torchvision():
    return _FOLDER.exists() or importlib.util.find_spec("torchvision") is not None


def torchvision():
    """Call it only in a child process: transformers would use torchvision from then on.

    PyPI's build cannot load its compiled ops beside a torch without CUDA, and its import needs two of them declared.
    """
    if importlib.util.find_spec("torchvision") is None:
        sys.path.append(str(_FOLDER))
        for library in (_FOLDER / "torchvision").glob("_C.*"):
            with suppress(OSError):
                torch.ops.load_library(library)
        for name in ("nms", "qnms"):
            if not hasattr(torch.ops.torchvision, name):
                torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou) -> Tensor")
    return importlib.import_module("torchvision")


def total(output):
    if isinstance(output, torch.Tensor):
        return output.float().square().mean()
    return sum(map(total, output.values() if isinstance(output, dict) else output))


def segmentation_loss(output):
    scores = output["out"]
    return F.cross_entropy(scores, scores.detach().argmin(1))


_IMAGE, _VIDEO = [(2, 3, 224, 224)], [(2, 3, 16, 224, 224)]
_UNTRAINED = {"weights_backbone": None}
#: The shapes of each one's inputs, its options, and its loss.
VISION = {
    **dict.fromkeys(
        ["alexnet", "vgg16", "resnet18", "squeezenet1_1", "mobilenet_v3_small", "shufflenet_v2_x0_5"],
        (_IMAGE, {}, total),
    ),
    **dict.fromkeys(["efficientnet_b0", "convnext_tiny", "vit_b_32", "swin_t"], (_IMAGE, {}, total)),
    "googlenet": (_IMAGE, {"init_weights": False}, total),
    "inception_v3": ([(2, 3, 299, 299)], {"init_weights": False}, total),
    **dict.fromkeys(
        ["fcn_resnet50", "deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large"],
        (_IMAGE, _UNTRAINED, segmentation_loss),
    ),
    "r3d_18": ([(2, 3, 8, 112, 112)], {}, total),
    "s3d": (_VIDEO, {}, total),
    "raft_small": ([(2, 3, 128, 128)] * 2, {}, total),
}


def vision_model(name, device):
    shapes, options, loss = VISION[name]
    build = torchvision().models.get_model_builder(name)
    with torch.device(device):
        model, inputs = build(**options), [torch.randn(shape) for shape in shapes]
    more = {"num_flow_updates": 2} if name.startswith("raft") else {}
    return model, lambda: loss(model(*inputs, **more))


def _ids(*shape):
    return torch.ones(shape, dtype=torch.int64)


def _text():
    return {"input_ids": _ids(2, 8), "labels": _ids(2, 8)}


def _pixels(size, **more):
    return lambda: {"pixel_values": torch.randn(2, 3, size, size), **more}


def _segments():
    return {"pixel_values": torch.randn(2, 3, 64, 64), "labels": _ids(2, 64, 64)}


_ONE = {"num_hidden_layers": 1}
#: By class, the changes to its default config, and a function that makes its inputs.
HUGGING_FACE = {
    "BertForMaskedLM": (_ONE, _text),
    "GPT2LMHeadModel": (_ONE, _text),
    "LlamaForCausalLM": (_ONE, _text),
    "T5ForConditionalGeneration": ({"num_layers": 1, "decoder_start_token_id": 0}, _text),
    "ViTModel": (_ONE, _pixels(256, interpolate_pos_encoding=True)),
    "CLIPVisionModel": (_ONE, _pixels(256, interpolate_pos_encoding=True)),
    "Dinov2Model": (_ONE, _pixels(252)),
    "SwinModel": ({"depths": [1] * 4}, _pixels(224)),
    "SegformerForSemanticSegmentation": ({"depths": [1] * 4}, _segments),
    "UperNetForSemanticSegmentation": ({"use_auxiliary_head": False}, _segments),
    "WhisperForConditionalGeneration": (
        {"encoder_layers": 1, "decoder_layers": 1},
        lambda: {"input_features": torch.randn(2, 80, 3000), "labels": _ids(2, 8)},
    ),
    "Wav2Vec2ForCTC": ({**_ONE, "apply_spec_augment": False}, lambda: {"input_values": torch.randn(2, 4000)}),
}


def hugging_face_model(name, device):
    changes, make_inputs = HUGGING_FACE[name]
    cls = getattr(importlib.import_module("transformers"), name)
    with torch.device(device):
        model, inputs = cls(cls.config_class(**changes)), make_inputs()
    return model, lambda: total(model(**inputs)[0])
