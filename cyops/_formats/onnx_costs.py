"""A bound on the work of each operator that `load_onnx` evaluates, before it runs.

Work is counted in numbers read or written, so it bounds both memory and time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .onnx_file import count
from .onnx_graph import Node

_WORK_PER_ARRAY = 512
_WORK_IN_PYTHON = 128  # for each number, where onnx's evaluator loops over them
_BLAS_TERMS_PER_WORK = 256
_WORK_TO_INTERPOLATE = 8
_MOST_AXES = 64

Shapes = Sequence[Sequence[int]]

# The results of these operators are about as large as their inputs together, or smaller.
_NOT_GROWING = {
    "Abs", "Acos", "Acosh", "ArgMax", "ArgMin", "Asin", "Asinh", "Atan", "Atanh", "BitCast",
    "BitwiseNot", "Cast", "CastLike", "Ceil", "Celu", "Compress", "Concat", "ConcatFromSequence",
    "Constant", "Cos", "Cosh", "CumProd", "CumSum", "DepthToSpace", "DynamicQuantizeLinear", "Elu",
    "Exp", "Expm1", "Flatten", "Floor", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool",
    "HardSigmoid", "HardSwish", "Hardmax", "Identity", "IsInf", "IsNaN", "LeakyRelu", "Log",
    "Log1p", "LogSoftmax", "LpNormalization", "MeanVarianceNormalization", "Mish", "Neg", "Not",
    "Optional", "OptionalGetElement", "OptionalHasElement", "Reciprocal", "ReduceL1", "ReduceL2",
    "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd",
    "ReduceSum", "ReduceSumSquare", "Relu", "Reshape", "Round", "Selu", "SequenceAt",
    "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength",
    "Shape", "Shrink", "Sigmoid", "Sign", "Sin", "Sinh", "Size", "Slice", "Softmax", "Softplus",
    "Softsign", "SpaceToDepth", "Sqrt", "Squeeze", "Swish", "Tan", "Tanh", "ThresholdedRelu",
    "Transpose", "Unsqueeze",
}  # fmt: skip
_BROADCASTING = {
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Clip", "Div", "Equal",
    "Greater", "GreaterOrEqual", "LayerNormalization", "Less", "LessOrEqual", "Max", "Mean", "Min",
    "Mod", "Mul", "Or", "PRelu", "Pow", "RMSNormalization", "Sub", "Sum", "Where", "Xor",
}  # fmt: skip
_LOOPING = {"Erf", "GatherElements", "Gelu", "ReverseSequence", "ScatterElements", "TopK", "Unique"}
# The work of these operators depends on values that no shape shows.
_UNBOUNDED = {"RoiAlign", "TfIdfVectorizer"}


def _work_to_read(value: Any) -> float:
    if isinstance(value, list):  # a sequence
        return sum(map(_work_to_read, value))
    return 0 if value is None else _WORK_PER_ARRAY + count(value.shape)


def _product(node: Node, a: Any, b: Any, *addend: Any) -> float:
    a = np.atleast_2d(a.T if node.attribute("transA") else a)
    b = b[:, None] if b.ndim == 1 else b.T if node.attribute("transB") else b
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    shape = np.broadcast_shapes(shape, *map(np.shape, addend))
    has_blas = a.dtype == b.dtype and a.dtype.char in "fd"
    return count(shape) * (1 + a.shape[-1] / (_BLAS_TERMS_PER_WORK if has_blas else 1))


def _padded(node: Node, x: Any, pads: Any = None, _: Any = None, axes: Any = None) -> float:
    pads = np.float64(node.attribute("pads", node.attribute("paddings")) if pads is None else pads)
    sizes = np.array(x.shape, float)
    np.add.at(
        sizes, np.arange(x.ndim) if axes is None else axes, np.abs(pads).reshape(2, -1).sum(0)
    )
    return count(sizes)


def _einsum(node: Node, inputs: Sequence[Any]) -> float:
    """Returns the work of an Einsum, which is the number of factors in all its terms.

    An axis is a letter with a size. The axes of an operand with an ellipsis all count as distinct.
    """
    terms = node.attribute("equation").decode().replace(" ", "").partition("->")[0].split(",")
    axes = {
        (letter if "." not in term else (n, axis), size)
        for n, (term, x) in enumerate(zip(terms, inputs, strict=True))
        for axis, (letter, size) in enumerate(zip(term.ljust(x.ndim), x.shape, strict=False))
    }
    return count(size for _, size in axes) * len(inputs)


def _windowed(node: Node, inputs: Shapes, result: Sequence[int]) -> float:
    """Returns the work of a convolution or pool: its padded input, and each window's terms."""
    x, weights = inputs[0], inputs[3 if node.operator == "QLinearConv" else 1 :][:1]
    kernel = np.array(node.attribute("kernel_shape") or weights[0][2:], float)
    margins = kernel * np.abs(np.float64(node.attribute("dilations", 1)))
    margins += np.abs(np.float64(node.attribute("pads", (0, 0)))).reshape(2, -1).sum(0)
    padded = count([*x[:2], *(x[2:] + margins)])
    if node.operator == "Conv":  # one product, of the windows laid out by an index for each axis
        terms = count([*x[:2], *result[2:], *kernel])
        return padded + count(result) + terms * (len(x) + result[1] / _BLAS_TERMS_PER_WORK)
    channels = count(x[1:2]) if "Conv" in node.operator else 1
    return padded + _WORK_IN_PYTHON * max(count(x), count(result)) * count(kernel) * channels


def _from_shapes(node: Node, inputs: Shapes, results: Shapes) -> float:
    size = sum(map(count, [*inputs, *results]))
    if "kernel_shape" in node.attributes or "Conv" in node.operator.removeprefix("CausalConv"):
        return _windowed(node, inputs, results[0])
    if node.operator in ("Resize", "Upsample"):  # one axis at a time
        largest = count(map(max, inputs[0], results[0]))
        return _WORK_TO_INTERPOLATE * largest + _WORK_PER_ARRAY * sum(results[0])
    if node.operator in ("CenterCropPad", "OneHot"):
        return size
    return size * (size + _WORK_PER_ARRAY)  # as if each of its numbers met every other


def _work_beyond_reading(node: Node, inputs: Sequence[Any], infer: Callable[[], Shapes]) -> float:
    shapes = [x.shape for x in inputs if isinstance(x, np.ndarray)]
    call: list[Any] = [node.operator, *inputs]
    match call:
        case operator, *_ if operator in _NOT_GROWING:
            return 0
        case operator, *_ if operator in _BROADCASTING:
            return count(np.broadcast_shapes(*shapes)) * max(len(shapes) - 1, 1)
        case operator, *_ if operator in _LOOPING:
            return _WORK_IN_PYTHON * sum(map(count, shapes))
        case "ConstantOfShape", shape:
            return count(shape.flat)
        case "Expand", x, shape:
            return count(np.broadcast_shapes(x.shape, tuple(shape)))
        case "Tile", x, repeats:
            return count(x.shape) * count(repeats.flat)
        case "Range", start, stop, step:
            return abs((float(stop.item()) - float(start.item())) / step.item())
        case "Gather", x, indices:
            return count(indices.shape) * count(np.delete(x.shape, node.attribute("axis", 0)))
        case "GatherND" | "ScatterND", x, indices, *_:
            each = x.shape[node.attribute("batch_dims", 0) + indices.shape[-1] :]
            return count(indices.shape[:-1]) * (count(each) + _WORK_IN_PYTHON)
        case "NonZero", x:
            return count(x.shape) * x.ndim
        case "SplitToSequence", x, *sizes:
            return _WORK_PER_ARRAY * (x.shape[node.attribute("axis", 0)] + sum(map(np.size, sizes)))
        case "Split", _, *sizes:
            pieces = abs(node.attribute("num_outputs", 0)) + len(node.attribute("split", ()))
            return _WORK_PER_ARRAY * (pieces + sum(map(np.size, sizes)))
        case "EyeLike" | "Trilu", x, *_ if x.ndim > 1:
            return 0
        case "QuantizeLinear" | "DequantizeLinear", x, *_ if not node.attribute("block_size"):
            axis = node.attribute("axis", 1)
            if all(shape in ((), (1,), x.shape[axis:][:1]) for shape in shapes[1:]):
                return 0
        case "BatchNormalization" | "InstanceNormalization", x, *_:
            if all(shape == x.shape[1:2] for shape in shapes[1:]):
                return 0
        case "Pad", *_:
            return _padded(node, *inputs)
        case "MatMul" | "Gemm", *_ if node.operator == "MatMul" or max(map(len, shapes)) < 3:
            return _product(node, *inputs)
        case "Einsum", *_:
            return _einsum(node, inputs)
    if node.operator not in _UNBOUNDED and (results := infer()):
        return _from_shapes(node, shapes, results)
    raise ValueError(
        f"its constants must come from operators whose work load_onnx can bound, got "
        f"{node.operator} in node {node.name!r}: store the result as an initialiser"
    )


def work_to_inspect(node: Node) -> float:
    ends = len(node.inputs) + len(node.outputs)
    return _WORK_IN_PYTHON * ends + sum(part.ByteSize() for part in node.attributes.values())


def work_to_evaluate(node: Node, inputs: Sequence[Any], infer: Callable[[], Shapes]) -> float:
    """Returns a bound on the work of evaluating `node` on these inputs.

    `infer` returns the shapes of the node's results, or an empty list if they cannot be known.
    """
    if abs(node.attribute("axis", 0)) > _MOST_AXES:  # the evaluator would add as many
        raise ValueError(f"the axis of node {node.name!r} must exist, got {node.attribute('axis')}")
    reading = sum(map(_work_to_read, inputs))
    return work_to_inspect(node) + reading + _work_beyond_reading(node, inputs, infer)
