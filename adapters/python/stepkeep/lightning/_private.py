"""What the adapter uses of Lightning beyond its public hooks. No hook lies between a step's plateau
scheduler and the next batch, and none lets a loop go on in mid-epoch."""

from typing import Any

from .._trainers import require_names, require_version
from ._package import module_for

_MEMBERS = {
    "": ("_run_sanity_check",),
    "_checkpoint_connector.": (
        *("_loaded_checkpoint", "dump_checkpoint", "restore_model", "restore_datamodule"),
        *("restore_callbacks", "restore_optimizers", "_restore_modules_and_callbacks"),
    ),
    "_logger_connector.": ("_callback_metrics",),
    "_signal_connector.": ("_slurm_sigusr_handler_fn", "register_signal_handlers"),
    "fit_loop.": (
        *("run", "on_run_start", "on_advance_end", "on_run_end", "on_iteration_done"),
        *("on_save_checkpoint", "_restarting", "_combined_loader", "_data_fetcher"),
        *("_load_combined_loader_states", "_last_train_dl_reload_epoch"),
        "_combined_loader_states_to_load",
    ),
    "fit_loop.epoch_loop.": (
        *("reset", "on_run_start", "advance", "on_advance_end", "on_iteration_done"),
        *("_restarting", "_num_ready_batches_reached", "_results.update_metrics"),
    ),
    "fit_loop.epoch_loop.val_loop.": (
        *("on_run_end", "on_iteration_done", "_combined_loader", "_data_fetcher"),
    ),
}


def require_known_trainer(trainer: Any) -> None:
    version = module_for(trainer).__version__
    require_version("Lightning", version, "2.5")
    names = [holder + name for holder, members in _MEMBERS.items() for name in members]
    require_names(f"Lightning {version}", trainer, names)
