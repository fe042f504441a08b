"""Chooses the weights to quantize, from their names and shapes and from what the loaders can take."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gatequant.cli.checkpoints.formats import FP8_BLOCK, MXFP4, MXFP6, NVFP4, Format
from gatequant.cli.checkpoints.stacking import LLAMA4
from gatequant.cli.checkpoints.weights import Weight
from gatequant.cli.console import CommandError, matches

LOADERS = ("transformers", "vllm")
IN_A_LAYER = re.compile(r"\.\d+\.")
EMBEDDING_HEAD_OR_ROUTER = re.compile(
    r"embed|router|_emb\.|relative_attention_bias|bias_values|(^|\.)(lm_heads?|(shared_)?head|classifier)\."
    r"|norm\w*\.weight$|\.(gate|wg|shared_expert_gate)\.weight$"
)
# vLLM builds these without quantization in many models, and transformers reads some of their weights directly.
SIDE_BRANCH = re.compile(
    r"vision|visual|audio|speech|image|projector|merger|connector|adapter|(^|\.)(mtp|indexer|compressor)\."
    r"|\.(dt_proj|x_proj|eh_proj)\b"
)
# By config.json's model_type. The first have layers of other classes; GPT-2's even hold [I, O].
WITHOUT_LINEAR = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "ibert")
REARRANGED_BY_TRANSFORMERS = re.compile(
    r"gte|hrm_text|inkling_mm_model|jina_embeddings_v3|lara_mini|minimax_m3_vl|mistral_large4|molmo[23]|nomic_bert"
    r"|param2moe|sarvam_moe|axk2|cosmos3_omni|ergo|hy_v4_vl|nemo_speechlm|unlimited_ocr"
)
EXPERT = re.compile(r"(.*\.experts)\.\d+\.")
JOINED_OR_SPLIT = re.compile(r"\.q_conv1d\.|ngram_embedding\.shard|vision.*\.wqkv\.")
# Neighbours that a server joins into one matrix, in its order.
FUSED = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "q_a_proj", "kv_a_proj_with_mqa", "kv_proj", "g_proj"),
    ("wq", "wk", "wv", "wq_a", "wkv", "wkv_a_with_mqa"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("c_fc_0", "c_fc_1"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
PLACE_IN_FUSED = {leaf: (group[0], place) for group in FUSED for place, leaf in enumerate(group)}

BY_ROLE = "embeddings, heads, routers and whatever is in no numbered layer"
WITH_OTHER_EXPERTS = "experts that are loaded together with one that is left alone"
ON_THE_SIDE = "vision, audio and other side branches, which loaders often build unquantized"


class Selection(NamedTuple):
    groups: list[list[Weight]]
    """What to convert. The weights of one group share an NVFP4 global scale."""
    reasons: dict[str, str]
    """Why each other matrix is left alone."""


def module_of(weight: Weight) -> str:
    return weight.name.removesuffix(".weight")


def fused_groups(weights: Sequence[Weight]) -> list[list[Weight]]:
    groups = defaultdict(list)
    for weight in weights:
        parent, _, leaf = module_of(weight).rpartition(".")
        first, place = PLACE_IN_FUSED.get(leaf, (leaf, 0))
        groups[parent, first].append((place, weight))
    return [[weight for _, weight in sorted(group, key=lambda member: member[0])] for group in groups.values()]


def own_reason(weight: Weight, fmt: Format | None, model_type: object) -> str | None:
    """Why a matrix cannot be converted, for any loader and whatever becomes of its neighbours."""
    name = weight.name
    if EMBEDDING_HEAD_OR_ROUTER.search(name) or not (IN_A_LAYER.search(module_of(weight)) or SIDE_BRANCH.search(name)):
        return BY_ROLE
    if fmt is None:
        return None
    if len(weight.shape) > 2 and re.search(r"expert|moe", name):
        return "experts stacked in one tensor, which loaders take only unquantized for this model"
    if len(weight.shape) > 2 or not name.endswith(".weight") or model_type in WITHOUT_LINEAR:
        return "not the weight of a torch.nn.Linear"
    if SIDE_BRANCH.search(name):
        return ON_THE_SIDE
    if not weight.data.size or (fmt is not FP8_BLOCK and weight.shape[1] % fmt.block):
        return f"a width that is no multiple of {fmt.block}"
    return None


class Reasons(dict[str, str]):
    """Why each tensor is left alone. The first reason stands."""

    def leave(self, weights: Iterable[Weight], reason: str) -> None:
        for weight in weights:
            self.setdefault(weight.name, reason)

    def leave_together(self, weights: Sequence[Weight], reason: str) -> None:
        if any(weight.name in self for weight in weights):
            self.leave(weights, reason)


def suit_vllm(reasons: Reasons, matrices: Sequence[Weight], fmt: Format) -> None:
    for group in fused_groups(matrices):
        if fmt is FP8_BLOCK and any(weight.shape[0] % fmt.block for weight in group[:-1]):
            reasons.leave(group, "vLLM would join them in the middle of a tile (--for transformers quantizes them)")
        reasons.leave_together(group, "vLLM joins them with a weight that is left alone")
    layers = defaultdict(list)
    for weight in matrices:
        if match := EXPERT.match(weight.name):
            layers[match[1]].append(weight)
    for experts in layers.values():
        if fmt is FP8_BLOCK and any(size % fmt.block for weight in experts for size in weight.shape):
            reasons.leave(experts, f"experts that tiles of {fmt.block} do not divide, which vLLM refuses")
        reasons.leave_together(experts, WITH_OTHER_EXPERTS)
    if fmt is FP8_BLOCK and any(experts[0].name not in reasons for experts in layers.values()):
        # vLLM's FP8 experts need quantized activations, which a config with a ragged width cannot declare.
        ragged = (weight for weight in matrices if weight.shape[-1] % fmt.block)
        reasons.leave(ragged, f"a width that is no multiple of {fmt.block}")


def suit_transformers(reasons: Reasons, matrices: Sequence[Weight], fmt: Format, model_type: object) -> None:
    if REARRANGED_BY_TRANSFORMERS.fullmatch(str(model_type)):
        reasons.leave(matrices, "transformers rearranges this model's weights (--for vllm quantizes them)")
    if model_type in LLAMA4:  # its experts become ordinary layers
        return
    # It reads all the tensors that it stacks, joins or splits by one scheme: the experts'.
    experts = [weight for weight in matrices if EXPERT.match(weight.name)]
    if fmt not in (MXFP4, MXFP6) or any(JOINED_OR_SPLIT.search(weight.name) for weight in matrices):
        reasons.leave(experts, f"experts, which transformers misreads in {fmt.name} (--for vllm quantizes them)")
    reasons.leave_together(experts, WITH_OTHER_EXPERTS)


def select(
    weights: Sequence[Weight], fmt: Format | None, model_type: object, skip: Sequence[str], loaders: Collection[str]
) -> Selection:
    """`fmt` is None for bfloat16."""
    matrices = [weight for weight in weights if weight.is_float and len(weight.shape) >= 2]
    reasons = Reasons({weight.name: reason for weight in matrices if (reason := own_reason(weight, fmt, model_type))})
    for pattern in skip:
        if not any(matches(weight.name, pattern) for weight in weights):
            raise CommandError(f'--skip "{pattern}" matches no tensor; try a form such as "down_proj" or "layers.0"')
        reasons.leave((weight for weight in matrices if matches(weight.name, pattern)), "--skip")
    if fmt and "transformers" in loaders:
        suit_transformers(reasons, matrices, fmt, model_type)
    if fmt and "vllm" in loaders:
        suit_vllm(reasons, matrices, fmt)
    chosen = [weight for weight in matrices if weight.name not in reasons]
    return Selection(fused_groups(chosen) if fmt is NVFP4 else [[weight] for weight in chosen], reasons)
