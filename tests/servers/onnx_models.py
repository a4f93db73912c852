import numpy as np
from onnx import helper, numpy_helper, save

from evo_attack.testing.toys import Linear


def export_linear(
    path, sizes=("N", 3, 8, 8), dtype=np.float32, channels_last=False, shape=(3, 8, 8)
):
    """The toy `Linear` as ONNX. It rounds to levels, so its answers never depend on the batch."""
    weight = Linear(shape).weight.detach().view(4, *shape)
    weight = weight.permute(0, 2, 3, 1) if channels_last else weight
    constants = {
        "scale": 1 if dtype == np.uint8 else 255,
        "middle": 128,
        "w": weight.flatten(1).T / 4096,
    }
    nodes = [
        helper.make_node("Cast", ["x"], ["float"], to=1),
        helper.make_node("Mul", ["float", "scale"], ["scaled"]),
        helper.make_node("Round", ["scaled"], ["levels"]),
        helper.make_node("Sub", ["levels", "middle"], ["centred"]),
        helper.make_node("Flatten", ["centred"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "linear",
        [
            helper.make_tensor_value_info(
                "x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes
            )
        ],
        [helper.make_tensor_value_info("y", 1, [sizes[0], 4])],
        [numpy_helper.from_array(np.asarray(v, np.float32), name) for name, v in constants.items()],
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path
