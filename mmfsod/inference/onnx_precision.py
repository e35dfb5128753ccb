"""Conversion of an ONNX graph's convolutions and linear layers to float16 or int8.

Resizing, normalization, attention, box arithmetic and NMS stay in float32.
"""

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper
from onnx.helper import make_graph, make_node

# Smaller weights, such as those of the prediction layers, add little to the file.
MIN_WEIGHT_SIZE = 16_384

type Initializers = dict[str, np.ndarray]


def convert_precision(graph: GraphProto, precision: str) -> None:
    """Convert the large layers of a float32 `graph` in place. `precision` is "fp16" or "int8"."""
    initializers = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    convert_layer = {"fp16": _convert_layer_to_float16, "int8": _convert_layer_to_int8}[precision]
    nodes: list[NodeProto] = []
    for node in graph.node:
        nodes += convert_layer(node, initializers) if _is_large_layer(node, initializers) else [node]
    used_names = {name for node in nodes for name in _list_inputs(node)}
    tensors = [
        numpy_helper.from_array(array, name) for name, array in initializers.items() if name in used_names
    ]
    graph.CopyFrom(make_graph(nodes, graph.name, graph.input, graph.output, tensors))


def _is_large_layer(node: NodeProto, initializers: Initializers) -> bool:
    """A MatMul with a 4-D constant resamples the position embeddings, and is not a layer."""
    rank = {"Conv": 4, "Gemm": 2, "MatMul": 2}.get(node.op_type)
    weight = initializers.get(node.input[1]) if rank else None
    return (
        weight is not None
        and (weight.ndim, weight.dtype) == (rank, np.float32)
        and weight.size >= MIN_WEIGHT_SIZE
    )


def _list_inputs(node: NodeProto) -> list[str]:
    """The branches of an If also read tensors of the enclosing graph."""
    inner_nodes = (inner for attribute in node.attribute for inner in attribute.g.node)
    return [*node.input, *(name for inner in inner_nodes for name in _list_inputs(inner))]


def _convert_layer_to_float16(node: NodeProto, initializers: Initializers) -> list[NodeProto]:
    """The layer computes in float16, as under autocast."""
    output, casts = node.output[0], []
    for index, name in enumerate(node.input):
        if name in initializers:
            node.input[index] = f"{name}.fp16"
            initializers[node.input[index]] = initializers[name].astype(np.float16)
        else:
            node.input[index] = f"{output}.input{index}.fp16"
            casts.append(make_node("Cast", [name], [node.input[index]], to=TensorProto.FLOAT16))
    node.output[0] = f"{output}.fp16"
    return [*casts, node, make_node("Cast", node.output, [output], to=TensorProto.FLOAT)]


def _convert_layer_to_int8(node: NodeProto, initializers: Initializers) -> list[NodeProto]:
    """Store the weight with one scale for each output channel. The layer still computes in float32.

    Quantized activations double the disagreement with float32 on DINOv2, and save little time.
    Cast and Mul, unlike DequantizeLinear, are folded when a runtime loads the graph.
    """
    name = node.input[1]
    node.input[1] = f"{name}.dequantized"
    if f"{name}.int8" in initializers:  # An earlier layer has the same weight.
        return [node]
    weight = initializers[name]
    input_axes = 0 if node.op_type == "MatMul" else tuple(range(1, weight.ndim))
    scale = np.maximum(np.abs(weight).max(input_axes, keepdims=True) / 127, np.finfo(np.float32).tiny)
    initializers |= {f"{name}.int8": np.rint(weight / scale).astype(np.int8), f"{name}.scale": scale}
    return [
        make_node("Cast", [f"{name}.int8"], [f"{name}.float"], to=TensorProto.FLOAT),
        make_node("Mul", [f"{name}.float", f"{name}.scale"], [node.input[1]]),
        node,
    ]
