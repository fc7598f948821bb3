"""Quantizes a timm classifier, and compares it with the float model and with ONNX Runtime's.

It calibrates on crops of some photographs and checks on crops of others. They have no labels, so
the float model's answers are the truth.
"""

import importlib.util
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from classifiers import (
    BATCH,
    CALIBRATION_PHOTOGRAPHS,
    Classifier,
    crops,
    milliseconds,
    model_for,
    parser_for,
    positive,
)
from torch import Tensor, fx, nn
from torch.fx.experimental.optimization import fuse

from highway_ext import quantize_model

CHECKED_PHOTOGRAPHS = [
    "chelsea",
    "flower.jpg",
    "stereo_motorcycle",
    "immunohistochemistry",
    "hubble_deep_field",
    "camera",
    "coins",
    "grass",
]


def quantized_by_onnxruntime(model: nn.Module, batches: list[Tensor], method: str) -> Classifier:
    """Static quantization, with a scale for each filter and a zero point for each activation."""
    import onnxruntime
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __len__(self) -> int:
            return len(batches)

        def set_range(self, start_index: int, end_index: int) -> None:
            self.left = iter(batches[start_index:end_index])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(({"x": batch.numpy()} for batch in self.left), None)

    methods = quantization.CalibrationMethod
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exported, prepared, result = (str(Path(folder, f"{i}.onnx")) for i in range(3))
        names: dict[str, Any] = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(model, (batches[0],), exported, dynamo=False, **names)
        quantization.quant_pre_process(exported, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            result,
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=methods.MinMax if method == "minmax" else methods.Percentile,
            extra_options={"CalibStridedMinMax": 1},  # It holds one batch's activations at a time.
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Without this, its sums saturate on x86 processors that lack VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(result, options, ["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.cpu().numpy()})[0])


def print_accuracy(model: Classifier, rivals: dict[str, Classifier], args: Any) -> None:
    batches = crops(CHECKED_PHOTOGRAPHS, args.crops, args.size)
    rows = [[run(x.to(args.device)).cpu() for run in (model, *rivals.values())] for x in batches]
    truth, *answers = map(torch.cat, zip(*rows, strict=True))
    print(f"against the float model, on {args.crops} crops:")
    for name, logits in zip(rivals, answers, strict=True):
        agreement = (logits.argmax(1) == truth.argmax(1)).float().mean()
        found, expected = (each - each.mean(1, keepdim=True) for each in (logits, truth))
        error = (found - expected).norm() / expected.norm()
        print(f"  {name:12}  top class {agreement:7.2%}  error of the logits {error:.1%}")


def print_speed(model: nn.Module, quantized: nn.Module, args: Any) -> None:
    dtype, batch = (torch.float16, 64) if args.device == "cuda" else (torch.float32, BATCH)
    layout: dict[str, Any] = {"dtype": dtype, "memory_format": torch.channels_last}
    folded = fuse(fx.symbolic_trace(model), no_trace=True).to(**layout)
    x = torch.randn(batch, 3, args.size, args.size, device=args.device).to(**layout)
    before, after = milliseconds(folded, x), milliseconds(quantized, x)
    print(f"a batch of {batch} on {args.device}:")
    print(f"  {dtype}, channels-last, batch norm folded: {before:.2f} ms")
    print(f"  int8: {after:.2f} ms, a speed-up of {before / after:.2f}x")


@torch.no_grad()
def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--method", choices=["minmax", "percentile"], default="minmax")
    parser.add_argument("--calibration", type=positive, default=80, help="crops to calibrate on")
    parser.add_argument("--crops", type=positive, default=400, help="crops to check on")
    parser.add_argument("--report", action="store_true", help="print each layer's effect")
    parser.add_argument("--max-error", type=float, default=0.2, help="inf converts every layer")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # The truth is float32's.
    logging.getLogger().setLevel(logging.ERROR)

    model = model_for(args)
    calibration = list(crops(CALIBRATION_PHOTOGRAPHS, args.calibration, args.size))
    rivals: dict[str, Classifier] = {}
    if all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])):
        rivals["ONNX Runtime"] = quantized_by_onnxruntime(model, calibration, args.method)
    else:
        print("Install onnx and onnxruntime to compare with them.")

    options = {"method": args.method, "max_error": args.max_error}
    quantized = quantize_model(model.to(args.device), calibration, **options)
    report = quantized.report()
    print(report if args.report else report[report.index("Multiply-adds") :])
    print_accuracy(model, {"highway_ext": quantized, **rivals}, args)
    print_speed(model, quantized, args)


if __name__ == "__main__":
    main()
