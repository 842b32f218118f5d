"""hookloop's counterpart of each hook of a LightningModule, a DataModule or a Callback.

The nearest spelling is often the wrong hook: `on_train_batch_end` comes after the update, and
`on_batch_end` before it. A test keeps the table in docs/from-lightning.md equal to this one.
"""

_GROUPS = {
    ("configure_model", "configure_sharded_model"): "`build_model`",
    ("forward",): "the same method of the model that `build_model` returns",
    ("prepare_data",): "`build_dataset`, which fires on every rank",
    (
        "train_dataloader",
        "val_dataloader",
        "test_dataloader",
    ): "`build_dataset`, with `build_collate` or `build_loader`",
    ("training_step", "validation_step", "test_step"): (
        "`compute_loss`; `run.split` tells which. "
        "Manual optimization's order of updates goes in `train_step`"
    ),
    ("manual_backward", "toggle_optimizer", "untoggle_optimizer"): (
        "`run.update`, called from `train_step`"
    ),
    ("training_step_end", "validation_step_end", "test_step_end"): "a wrapper of `compute_loss`",
    ("configure_optimizers",): "the config, or `build_optimizer` and `build_scheduler`",
    ("lr_scheduler_step",): "`build_scheduler`, whose scheduler is stepped once a step",
    ("configure_callbacks",): "the plugins section of the config",
    ("setup",): ("`build_dataset` for data, or else `on_run_start`, where nothing is built yet"),
    ("on_fit_start",): "`on_train_start`, or `on_run_start` to come before anything is built",
    ("on_train_epoch_start",): "`on_epoch_start`",
    ("on_train_epoch_end", "training_epoch_end"): "`on_epoch_end`",
    ("on_before_batch_transfer",): "`build_collate`",
    ("transfer_batch_to_device", "on_after_batch_transfer"): "a wrapper of `fetch_batch`",
    ("on_train_batch_start",): "`on_batch_start`, or `on_step_start` for once an update",
    ("on_before_backward",): "a wrapper of `backward`",
    ("on_after_backward",): "`on_batch_end`",
    ("on_before_optimizer_step",): "`on_gradients`",
    (
        "configure_gradient_clipping",
        "clip_gradients",
    ): "`on_gradients`, or train.clip_norm in the config",
    (
        "on_before_zero_grad",
        "optimizer_zero_grad",
    ): "a wrapper of `optimizer_step`, after which the gradients are cleared",
    ("on_train_batch_end",): "`on_step_end`, or `on_batch_end` for each batch, before the update",
    (
        "on_validation_start",
        "on_validation_epoch_start",
        "on_test_start",
        "on_test_epoch_start",
    ): "`on_eval_start`",
    (
        "on_validation_model_eval",
        "on_test_model_eval",
    ): "`on_eval_start`, where the model is in eval mode",
    (
        "on_validation_model_train",
        "on_test_model_train",
        "on_validation_model_zero_grad",
    ): "a wrapper of `evaluate`",
    ("on_validation_batch_start", "on_test_batch_start"): "`on_eval_batch_start`",
    ("on_validation_batch_end", "on_test_batch_end"): "`on_eval_batch_end`",
    ("on_validation_epoch_end", "on_test_epoch_end", "validation_epoch_end", "test_epoch_end"): (
        "`derive_metrics`, to compute a metric from what `run.collect` gathered, or `on_eval_end`"
    ),
    ("on_validation_end", "on_test_end"): "`on_eval_end`",
    ("on_save_checkpoint", "state_dict"): "a plain method `state_dict()`, with no @hookimpl",
    (
        "on_load_checkpoint",
        "load_state_dict",
    ): "a plain method `load_state_dict(state)`, with no @hookimpl",
    ("on_exception",): "`on_error`",
    ("teardown", "on_fit_end"): "`on_run_end`, which fires after a failure too",
    (
        "on_sanity_check_start",
        "on_sanity_check_end",
    ): "`on_eval_start` and `on_eval_end` at step 0, with eval.at_start in the config",
    ("predict_step",): "`predict_batch`",
    ("predict_dataloader",): "`build_dataset`, for the split predict",
    (
        "on_predict_batch_start",
        "on_predict_batch_end",
        "on_predict_model_eval",
    ): "a wrapper of `predict_batch`",
    (
        "on_predict_start",
        "on_predict_end",
        "on_predict_epoch_start",
        "on_predict_epoch_end",
    ): "your own code around the loop over hookloop.predict",
}

COUNTERPARTS = {name: counterpart for names, counterpart in _GROUPS.items() for name in names}
