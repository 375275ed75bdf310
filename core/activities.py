"""What a rank is doing, told from its stack. All knowledge of training frameworks is this table."""

import re
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache


class Activity(Enum):
    """Each value completes "The rank is …"."""

    SAVING = "saving"
    LOADING = "loading a model or a checkpoint"
    EVALUATING = "evaluating"
    GENERATING = "generating"
    UPLOADING = "uploading"
    PREPROCESSING = "preparing data"
    STARTING_LOADER = "starting its data loader"
    COMPILING = "compiling"
    ENDING_EPOCH = "ending an epoch"
    IMPORTING = "importing modules"
    # The ordinary path of a step, on which nothing should block for long.
    FETCHING = "waiting for a batch"
    STEPPING = "in a training step"


ORDINARY = frozenset({Activity.FETCHING, Activity.STEPPING})

_WITHIN_A_STEP = (Activity.GENERATING, Activity.COMPILING, Activity.SAVING, Activity.UPLOADING)
"""A step may hold these. Inside one, a function called `validate` is just a function."""

_ANY = r".*"
_LIGHTNING = r"(lightning/pytorch|pytorch_lightning)"
_A = Activity

_TABLE: tuple[tuple[Activity, str, str], ...] = (
    # The activity, then patterns for how a frame's path ends and for its whole function name.
    (_A.STARTING_LOADER, r"rankwatch", "first_batch"),  # The capture adds this frame.
    (
        _A.STARTING_LOADER,
        r"torch/utils/data/dataloader.py",
        "_get_iterator|_reset|_shutdown_workers",
    ),
    (_A.STARTING_LOADER, r"accelerate/data_loader.py", "skip_first_batches"),
    (_A.STARTING_LOADER, rf"{_LIGHTNING}/loops/.*", "setup_data"),
    (_A.SAVING, _ANY, r"_?save_(checkpoint|ckpt|model|pretrained|state|16bit_model)\w*"),
    (_A.SAVING, r"transformers/trainer.py", r"_save\w*|_rotate_checkpoints"),
    (_A.SAVING, r"torch/serialization.py", "save"),
    (_A.SAVING, r"safetensors/.*", r"save\w*"),
    (_A.SAVING, r"torch/distributed/checkpoint/state_dict_saver.py", _ANY),
    (_A.SAVING, r"megatron/core/dist_checkpointing/.*", r"save|maybe_finalize_async_calls"),
    (_A.SAVING, r"torchtitan/components/checkpoint.*", r"save|dcp_save|_async_wait|maybe_wait\w+"),
    (_A.LOADING, _ANY, r"_?load_(checkpoint|state|from_checkpoint|best_model)|from_pretrained"),
    (_A.LOADING, r"torch/serialization.py|safetensors/.*", r"load\w*"),
    (_A.LOADING, r"torch/distributed/checkpoint/state_dict_loader.py", _ANY),
    (_A.LOADING, r"megatron/core/dist_checkpointing/.*|torchtitan/components/checkpoint.*", "load"),
    (_A.EVALUATING, _ANY, r"evaluate|validate|validation_step|evaluate_and_print_results"),
    (_A.EVALUATING, r"transformers/trainer.py", "evaluation_loop|predict"),
    (_A.EVALUATING, rf"{_LIGHTNING}/loops/(evaluation|prediction)_loop.py", _ANY),
    (_A.EVALUATING, r"deepspeed/runtime/pipe/engine.py", "eval_batch"),
    (_A.GENERATING, _ANY, r"generate|_generate_and_score_completions"),
    (_A.GENERATING, r"megatron/core/inference/.*", _ANY),
    (_A.UPLOADING, _ANY, r"push_to_hub|upload_(file|folder|fileobj)|log_artifacts?"),
    (_A.UPLOADING, r"transformers/trainer.py", "_push_from_checkpoint|_finish_current_push"),
    (
        _A.PREPROCESSING,
        r"datasets/(arrow_dataset|dataset_dict|load|builder).py",
        "map|filter|load_dataset|download_and_prepare",
    ),
    (_A.PREPROCESSING, rf"{_LIGHTNING}/trainer/.*", "prepare_data|_call_setup_hook"),
    (_A.PREPROCESSING, r"megatron/core/datasets/blended_megatron_dataset_builder.py", _ANY),
    (_A.COMPILING, r"torch/_dynamo/convert_frame.py|torch/_inductor/compile_fx.py", _ANY),
    (_A.COMPILING, r"torch/utils/cpp_extension.py|triton/compiler/compiler.py", _ANY),
    (_A.COMPILING, r"deepspeed/ops/op_builder/builder.py", "jit_load"),
    (_A.ENDING_EPOCH, rf"{_LIGHTNING}/loops/fit_loop.py", "on_advance_end|on_run_end"),
    (_A.ENDING_EPOCH, r"transformers/trainer_callback.py", "on_epoch_end|on_train_end"),
    (_A.IMPORTING, r"<frozen importlib._bootstrap>", "_find_and_load"),
    (_A.FETCHING, r"torch/utils/data/dataloader.py", "__next__|_next_data"),
    (_A.STEPPING, _ANY, r"forward|backward|train(ing)?_step|compute_loss|optimizer_step"),
    (_A.STEPPING, r"torch/(nn/modules/module.py|autograd/.*|optim/.*|amp/grad_scaler.py)", _ANY),
    (_A.STEPPING, r"torch/distributed/pipelining/.*|megatron/core/pipeline_parallel/.*", _ANY),
    (_A.STEPPING, r"deepspeed/runtime/(pipe/)?engine.py", "step|train_batch"),
)

# `path:line in function`, where the function may be qualified by its class.
_FRAME = re.compile(r"(?P<path>.*):\d+ in (?:.*\.)?(?P<function>[^.]+)")
_ROWS = [
    (activity, re.compile(rf"(?:^|/)(?:{path})$"), re.compile(function))
    for activity, path, function in _TABLE
]


def activity_of(frames: Sequence[str]) -> Activity | None:
    """What a stack shows, if it is known. `frames` are innermost first.

    The outermost phase counts: a forward pass inside an evaluation is evaluation, and generation
    inside a training step is generation. But whatever a dataset does to make a batch, such as
    loading a file, is part of fetching it.
    """
    ordinary, vague = None, None
    for activity in filter(None, map(_activity_of_frame, reversed(frames))):
        if activity is Activity.STARTING_LOADER:
            return activity
        if activity is Activity.ENDING_EPOCH:
            vague = activity  # What it calls may say more, such as that it saves.
        elif activity in ORDINARY:
            ordinary = activity if ordinary is not Activity.FETCHING else ordinary
        elif ordinary is None or (ordinary is Activity.STEPPING and activity in _WITHIN_A_STEP):
            return activity
    return vague or ordinary


@lru_cache(maxsize=4096)
def _activity_of_frame(frame: str) -> Activity | None:
    parts = _FRAME.fullmatch(frame)
    if not parts or parts["function"] == "<module>":  # A module that is imported does not yet run.
        return None
    for activity, path, function in _ROWS:
        if function.fullmatch(parts["function"]) and path.search(parts["path"]):
            return activity
    return None
