"""The specs of `InputEmbedding` and `Head`. Their costs count the vocabulary's padding."""

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.norm_spec import norm_spec
from megatron_lite.model.blocks.own_spec import own_spec
from megatron_lite.model.spec import BlockSpec, Cost, Setting, TensorSpec, holding
from megatron_lite.parallel.axes import TENSOR


def embedding_spec(config: ModelConfig, setting: Setting) -> BlockSpec:
    spec = _vocabulary_matrix(config, setting, _words_std(config)).named("words")
    if config.use_rotary_position_embeddings:
        return spec
    shape = (config.max_position_embeddings or 0, config.hidden_size)
    std = _other_std(config)
    return spec + holding(setting, weight=TensorSpec(shape, initial_std=std)).named("positions")


def head_spec(config: ModelConfig, setting: Setting) -> BlockSpec:
    """With its output matrix, tied or not."""
    norm = own_spec(config, setting, "norm_block", config.num_layers)
    norm = norm or norm_spec(config, setting, config.hidden_size, setting.own_share)
    return norm.named("norm") + output_spec(config, setting)


def output_spec(config: ModelConfig, setting: Setting) -> BlockSpec:
    matrix = _vocabulary_matrix(config, setting, _other_std(config)).named("output")
    return matrix + Cost(linear_flops=2 * matrix.cost.parameters)


def _words_std(config: ModelConfig) -> float:
    is_own = config.adjust_word_embedding_init
    return config.word_embedding_init_std if is_own else config.init_method_std


def _other_std(config: ModelConfig) -> float:
    """Of the positions and the output matrix, which muP treats as it does the words."""
    return _words_std(config) if config.use_mup else config.init_method_std


def _vocabulary_matrix(config: ModelConfig, setting: Setting, std: float) -> BlockSpec:
    weight = TensorSpec((config.vocab_size, config.hidden_size), {TENSOR: 0}, initial_std=std)
    own_rows = config.padded_vocab_size(setting.tensor_size) // setting.tensor_size
    sent = setting.sent(2 * config.hidden_size, setting.tensor_size)
    return BlockSpec({"weight": weight}, Cost(own_rows * config.hidden_size, tensor_bytes=sent))
