"""The axes along which ranks differ, and the groups that they form. Needs no torch."""

PIPELINE, DATA, TENSOR = "pipeline", "data", "tensor"
# From the slowest to the fastest. Tensor ranks are neighbours, as they talk most.
AXES = (PIPELINE, DATA, TENSOR)
# Those that can split a tensor. It is replicated along any of them that its spec does not name.
WEIGHT_AXES = (TENSOR,)

# Each group of `Mesh`, named for its use, and the axes along which its ranks differ.
GROUP_AXES = {
    "pipeline": (PIPELINE,),
    "tensor": (TENSOR,),
    "batch": (DATA,),
    "gradients": (DATA,),
    "shards": (DATA,),
    "stage": (DATA, TENSOR),
    "model": (PIPELINE, TENSOR),
}
