"""Finds the head of a sequence-classification or reward adapter among its tensors."""

from lorakeet.adapters.config import LoraConfig
from lorakeet.adapters.tensors import LazyTensor, Tensors, pop_tensor
from lorakeet.common.errors import AdapterError
from lorakeet.models.spec import ModelSpec

SCORE = "score"
MAX_LABELS = 8192


def pop_score_head(tensors: Tensors, spec: ModelSpec, config: LoraConfig) -> LazyTensor | None:
    """A base model has no such layer, so an adapter must save it whole: [labels, hidden], with no bias."""
    names = [name for name in tensors if name.startswith(f"{SCORE}.")]
    if not names:
        return None
    if config.task_type == "TOKEN_CLS" or f"{SCORE}.bias" in names:
        raise AdapterError("its head classifies each token, but only whole sequences can be classified")
    if config.task_type not in ("SEQ_CLS", ""):
        raise AdapterError(
            f"it holds {names[0]}, a classification head, but its task_type is {config.task_type!r:.40}. "
            'If it was trained as a classifier or a reward model, set task_type to "SEQ_CLS"'
        )
    if names != [f"{SCORE}.weight"]:
        raise AdapterError(
            f"it holds {max(names, key=len)}, but a classification head must be saved whole, since the base "
            'model has none. Train with task_type="SEQ_CLS", and leave score out of target_modules'
        )
    shape = tensors[names[0]].shape
    most = min(MAX_LABELS, spec.vocab_size)
    if len(shape) == 2 and not 0 < shape[0] <= most:
        raise AdapterError(f"its classification head has {shape[0]:,} labels, where 1 to {most:,} are served")
    return pop_tensor(tensors, (*shape[:1], spec.hidden_size), names[0])
