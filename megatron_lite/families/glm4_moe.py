"""GLM-4.5 and its successors: DeepSeek-V3's experts and multi-token prediction, with GQA."""

from collections.abc import Mapping
from typing import Any

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families import llama, mixture
from megatron_lite.families.family import NEUTRAL
from megatron_lite.families.names import NameTable

MODULES = mixture.MODULES | {
    **mixture.projections("shared", "shared_experts"),
    "layers.{}.mlp.router.expert_bias": "model.layers.{}.mlp.gate.e_score_correction_bias",
    "layers.{}.embedding_norm": "model.layers.{}.enorm",
    "layers.{}.hidden_norm": "model.layers.{}.hnorm",
    "layers.{}.projection": "model.layers.{}.eh_proj",
    "layers.{}.final_norm": "model.layers.{}.shared_head.norm",
}
MTP_COPIES = {
    "model.layers.{}.embed_tokens.weight": "embedding.words.weight",
    "model.layers.{}.shared_head.head.weight": "head.output.weight",
}
KEYS = llama.KEYS | {
    "vocab_size": ("vocab_size", 151552),
    "intermediate_size": ("ffn_hidden_size", 10944),
    "num_hidden_layers": ("num_layers", 46),
    "num_attention_heads": ("num_attention_heads", 96),
    "num_key_value_heads": ("num_key_value_heads", 8),
    "max_position_embeddings": ("max_position_embeddings", 131072),
    "rms_norm_eps": ("layernorm_epsilon", 1e-5),
    "attention_bias": ("add_qkv_bias", False),
    "use_qk_norm": ("qk_layernorm", False),
    "n_routed_experts": ("num_experts", 128),
    "num_experts_per_tok": ("moe_router_topk", 8),
    "moe_intermediate_size": ("moe_ffn_hidden_size", 1408),
    "routed_scaling_factor": ("moe_router_topk_scaling_factor", 1.0),
    "n_group": ("moe_router_num_groups", 1),
    "topk_group": ("moe_router_group_topk", 1),
    "num_nextn_predict_layers": ("mtp_num_layers", 1),
}
ALIASES = {"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"}
# DeepSeek's own code reads these. transformers does not.
NEUTRAL_ROUTER = {
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
}


class SigmoidRouted(mixture.MixtureFamily):
    dense_layers = 1  # transformers' default of first_k_dense_replace

    def has_experts(self, stated: Mapping[str, Any], layer: int) -> bool:
        return layer >= stated.get("first_k_dense_replace", self.dense_layers)

    def read_router(
        self,
        stated: Mapping[str, Any],
        values: dict[str, Any],
        layers: int,
        refused: dict[str, Any],
    ) -> dict[str, Any]:
        topk, shared = values["moe_router_topk"], stated.get("n_shared_experts", 1)
        groups, kept = values["moe_router_num_groups"], values["moe_router_group_topk"]
        if not kept or kept == groups:
            groups = kept = None
        elif topk // kept != 2:  # We score a group by that many experts, transformers by two.
            refused["topk_group"] = kept
        if bool(stated.get("norm_topk_prob", True)) != (topk > 1):
            refused["norm_topk_prob"] = stated.get("norm_topk_prob", True)
        if not shared:
            refused["n_shared_experts"] = shared
        return {
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_num_groups": groups,
            "moe_router_group_topk": kept,
            "moe_shared_expert_intermediate_size": (shared or 1) * values["moe_ffn_hidden_size"],
            # As the pretraining of DeepSeek-V3 and of GLM-4.5 ended: with the bias held still.
            "moe_router_bias_update_rate": 0.0,
            "moe_aux_loss_coeff": 1e-4,
        }

    def write_router(self, config: ModelConfig) -> dict[str, Any]:
        kept, topk = config.moe_router_group_topk, config.moe_router_topk
        has_groups = kept and topk // kept == 2
        shared = config.moe_shared_expert_intermediate_size or 0
        sparse = [config.has_experts(layer) for layer in range(config.num_layers)]
        return {
            "first_k_dense_replace": [*sparse, True].index(True),
            "n_shared_experts": max(shared // config.expert_ffn_size, 1),
            "n_group": config.moe_router_num_groups if has_groups else 1,
            "topk_group": kept if has_groups else 1,
            "norm_topk_prob": topk > 1,
        }


FAMILY = SigmoidRouted(
    "Glm4MoeForCausalLM",
    NameTable("model.", MODULES, mtp_copies=MTP_COPIES),
    KEYS,
    llama.FIXED,
    export_order=13,
    neutral=NEUTRAL | NEUTRAL_ROUTER,
    aliases=ALIASES,
    rotary_percent=0.5,
)
