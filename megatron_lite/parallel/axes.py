"""The axes along which ranks differ, and the groups that they form. Needs no torch."""

PIPELINE, DATA, CONTEXT, TENSOR = "pipeline", "data", "context", "tensor"
# From the slowest to the fastest. Tensor ranks are neighbours, as they talk most.
AXES = (PIPELINE, DATA, CONTEXT, TENSOR)
# Experts see the same ranks another way: their axis is cut out of data x context.
EXPERT_DATA, EXPERT = "expert_data", "expert"
EXPERT_AXES = (PIPELINE, EXPERT_DATA, EXPERT, TENSOR)
# Those that can split a tensor. It is replicated along any of them that its spec does not name.
WEIGHT_AXES = (TENSOR,)

# Each group of `Mesh`, named for its use, and the axes along which its ranks differ.
GROUP_AXES = {
    "pipeline": (PIPELINE,),
    "tensor": (TENSOR,),
    "context": (CONTEXT,),
    "batch": (DATA,),
    "gradients": (DATA, CONTEXT),
    "shards": (DATA, CONTEXT),
    "stage": (DATA, CONTEXT, TENSOR),
    "model": (PIPELINE, TENSOR),
    "expert": (EXPERT,),
    "expert_shards": (EXPERT_DATA,),
}
# A communicator runs its collectives in turn. ZeRO's are long and run beside the passes, so these
# groups share none with the others, even where their ranks are the same.
BACKGROUND_GROUPS = ("shards", "expert_shards")
