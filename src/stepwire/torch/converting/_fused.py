"""A TorchRec table whose optimizer is applied in backward trains as FBGEMM would train it.

That is what `DistributedModelParallel` does, whose place `distribute` takes. Only a program that
has TorchRec imports this module.
"""

import inspect
from typing import Any

from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from torch import optim
from torchrec.optim import optimizers

from stepwire.torch.converting._matching import (
    Owner,
    Recipe,
    ServerOptimizer,
    cannot_match,
    is_rowwise,
    match,
)

DEFAULTS = {
    name: each.default
    for name, each in inspect.signature(SplitTableBatchedEmbeddingBagsCodegen).parameters.items()
}
# FBGEMM's other keywords must be at their defaults.
HONOURED = {"learning_rate", "eps", "beta1", "beta2", "weight_decay", "weight_decay_mode"}
WITHOUT_EFFECT = {
    *("cache_algorithm", "cache_load_factor", "cache_sets", "cache_reserved_memory", "enforce_hbm"),
    *("prefetch_pipeline", "multipass_prefetch_config", "uvm_host_mapped", "device"),
    *("uvm_non_rowwise_momentum", "stochastic_rounding"),  # Rounding is for float16 tables.
}
_NAMESAKES = {
    optimizers.SGD: optim.SGD,
    optimizers.Adagrad: optim.Adagrad,
    optimizers.Adam: optim.Adam,
}
_ADVICE = {
    "gradient_clipping": "clamp the gradient of the collection's output in a hook",
    "max_norm": "apply torch.renorm to the collection's output",
    "optimizer": "name the optimizer by its class alone",
}


def match_fused(name: str, weight: Any, owner: Owner) -> ServerOptimizer:
    [kind], [given] = weight._optimizer_classes, weight._optimizer_kwargs
    keywords = Recipe.of(name, owner).keywords if type(owner.optimizer) is kind else {}
    for keyword, value in given.items():
        if keyword in {"lr", *keywords, *HONOURED, *WITHOUT_EFFECT}:
            continue
        if keyword not in DEFAULTS or keyword == "optimizer" or value != DEFAULTS[keyword]:
            raise cannot_match(name, f"{keyword}={value}", _ADVICE.get(keyword, "leave it out"))
    fused, kind = DEFAULTS | given, _NAMESAKES.get(kind, kind)
    decay, mode = fused["weight_decay"], fused["weight_decay_mode"]
    if decay and kind is not optim.AdamW and not (is_rowwise(kind) and mode == WeightDecayMode.L2):
        raise cannot_match(
            name,
            f"weight_decay={decay} with weight_decay_mode={mode.name}, which FBGEMM and PyTorch "
            "apply differently",
            "use RowWiseAdagrad with WeightDecayMode.L2, or torch.optim.AdamW",
        )
    if mode not in (WeightDecayMode.NONE, WeightDecayMode.L2, WeightDecayMode.DECOUPLE):
        raise cannot_match(name, f"weight_decay_mode={mode.name}", "leave it out")
    if "lr" not in given or not keywords:
        keywords["lr"] = given.get("lr", fused["learning_rate"])
    keywords |= {"eps": fused["eps"]}
    if kind is optim.Adam and "betas" not in given:
        keywords["betas"] = fused["beta1"], fused["beta2"]
    return match(name, Recipe(kind, keywords))
