"""The table of every private name of torch and Lightning that guardtrain reads, sets or patches.

Three things come from it: the check that switches a feature off when a name is missing (`lookup.require`), the tests in
tests/patching/test_table.py, and the page docs/reference/private-names.md, which `make private-names` writes.
"""

from dataclasses import dataclass

from guardtrain.common.faults import Feature


@dataclass(frozen=True)
class Row:
    """Some names of one module or class that are used for one purpose. Spaces separate the names.

    Attributes:
        owner: The module, and after a colon the class or object within it.
        features: What is off if a name is missing.
        sets: The names that are assigned to, for good or as Lightning itself would.
        patches: The names that `Patches` replaces for a while.
        is_optional: Whether some supported version lacks them, so that the code does without.
    """

    owner: str
    purpose: str
    features: tuple[Feature, ...]
    reads: str = ""
    sets: str = ""
    patches: str = ""
    is_optional: bool = False

    @property
    def names(self) -> list[str]:
        """All names of the row."""
        return f"{self.reads} {self.sets} {self.patches}".split()


TABLE = (
    # Watching a Trainer
    Row(
        "lightning.pytorch.loops.training_epoch_loop:_TrainingEpochLoop",
        "Tell which step it is, and when a validation run is due.",
        (Feature.WATCHING,),
        reads="_batches_that_stepped _should_accumulate _num_ready_batches_reached _should_check_val_epoch "
        "_should_check_val_fx batch_progress val_loop",
    ),
    Row(
        "lightning.pytorch.loops.fit_loop:_FitLoop",
        "Find the loaders, and hear of a failure in a spawned rank.",
        (Feature.WATCHING,),
        reads="_combined_loader _data_fetcher epoch_loop epoch_progress",
        patches="advance",
    ),
    Row(
        "lightning.pytorch.loops.evaluation_loop:_EvaluationLoop",
        "Count the batches of an evaluation, and find its loaders.",
        (Feature.WATCHING,),
        reads="_combined_loader batch_progress max_batches",
    ),
    Row(
        "lightning.pytorch.strategies.launchers.multiprocessing",
        "Tell that the ranks are spawned.",
        (Feature.WATCHING,),
        reads="_MultiProcessingLauncher",
    ),
    Row(
        "lightning.pytorch.trainer.trainer:Trainer",
        "Tell which steps are logged.",
        (Feature.WATCHING,),
        reads="_logger_connector",
    ),
    Row(
        "lightning.pytorch.trainer.connectors.logger_connector.logger_connector:_LoggerConnector",
        "Tell which steps are logged.",
        (Feature.WATCHING,),
        reads="should_update_logs",
    ),
    Row(
        "lightning.pytorch.trainer.connectors.callback_connector:_CallbackConnector",
        "Find on the stack the Trainer to which GUARDTRAIN adds a guard.",
        (Feature.WATCHING,),
        reads="on_trainer_init",
    ),
    Row(
        "lightning.pytorch.loggers.wandb:WandbLogger",
        "Log to W&B without moving its step.",
        (Feature.USERS_LOGGER,),
        reads="_prefix _wandb_init",
    ),
    Row(
        "torch.utils.tensorboard.writer:SummaryWriter",
        "Write a profile to the logger's own file.",
        (Feature.TRACING,),
        reads="_get_file_writer",
    ),
    # Watching a program that has no guard
    Row("torch", "Keep dynamo out of the hook on all optimizers.", (Feature.ANY_PROGRAM,), reads="_disable_dynamo"),
    Row(
        "torch.utils.data.dataloader:_BaseDataLoaderIter",
        "Tell where an epoch ends, by the passes over a loader.",
        (Feature.ANY_PROGRAM,),
        reads="_num_yielded _index_sampler _dataset",
        patches="__init__ _reset",
    ),
    # Saving
    Row(
        "lightning.pytorch.loops.training_epoch_loop:_TrainingEpochLoop",
        "Save or stop between two steps, with counters from which Lightning resumes.",
        (Feature.SAVING,),
        reads="scheduler_progress automatic_optimization update_lr_schedulers",
        sets="_batches_that_stepped",
        patches="on_advance_end",
    ),
    Row(
        "lightning.pytorch.loops.fit_loop:_FitLoop",
        "Save or stop between two epochs.",
        (Feature.SAVING,),
        patches="on_advance_end",
    ),
    Row(
        "lightning.pytorch.loops.evaluation_loop:_EvaluationLoop",
        "Save or stop before a validation run.",
        (Feature.SAVING,),
        patches="run",
    ),
    Row(
        "lightning.pytorch.loops.progress:_ProcessedTracker",
        "Count only the finished steps in a checkpoint.",
        (Feature.SAVING,),
        sets="ready started processed completed",
    ),
    Row(
        "lightning.pytorch.trainer.trainer:Trainer",
        "Build a checkpoint on one rank.",
        (Feature.SAVING,),
        reads="_checkpoint_connector",
    ),
    Row(
        "lightning.fabric.plugins.io.torch_io",
        "Stream a checkpoint to its file, which Lightning builds in memory.",
        (Feature.SAVING,),
        patches="_atomic_save",
    ),
    Row(
        "lightning.pytorch.plugins.io.async_plugin:AsyncCheckpointIO",
        "Write the guard's checkpoints at once, and hear when yours are whole.",
        (Feature.SAVING,),
        sets="_error",
        patches="save_checkpoint",
    ),
    Row(
        "lightning.pytorch.plugins.io.wrapper",
        "Find the writer within a wrapper.",
        (Feature.SAVING,),
        reads="_WrappingCheckpointIO",
    ),
    Row(
        "lightning.pytorch.callbacks.model_checkpoint:ModelCheckpoint",
        "Tell how old your last checkpoint is.",
        (Feature.SAVING,),
        reads="_last_global_step_saved",
    ),
    Row(
        "lightning.pytorch.strategies.fsdp:FSDPStrategy",
        "Tell whether rank 0 gathers a checkpoint.",
        (Feature.SAVING,),
        reads="_state_dict_type",
    ),
    Row(
        "lightning.pytorch.strategies.model_parallel:ModelParallelStrategy",
        "Tell whether rank 0 gathers a checkpoint.",
        (Feature.SAVING,),
        reads="_save_distributed_checkpoint",
    ),
    Row(
        "lightning.pytorch.strategies.fsdp",
        "Tell whether a sharded checkpoint may go to a URL.",
        (Feature.SAVING,),
        reads="_resolve_path",
        is_optional=True,
    ),
    Row(
        "lightning.pytorch.tuner.lr_finder",
        "See on the stack that a search is running.",
        (Feature.SAVING,),
        reads="_lr_find",
    ),
    Row(
        "lightning.pytorch.tuner.batch_size_scaling",
        "See on the stack that a search is running.",
        (Feature.SAVING,),
        reads="_scale_batch_size",
    ),
    Row(
        "lightning.pytorch.callbacks.lr_finder:LearningRateFinder",
        "Tell a fit from the Tuner's way into one.",
        (Feature.SAVING,),
        reads="_early_exit",
    ),
    Row(
        "lightning.pytorch.trainer.trainer:Trainer",
        "Find the cluster's signal and Lightning's handlers.",
        (Feature.SIGNALS,),
        reads="_accelerator_connector _signal_connector received_sigterm",
    ),
    Row(
        "lightning.pytorch.trainer.connectors.signal_connector:_SignalConnector",
        "End at SIGTERM as Lightning does, once the fit is saved.",
        (Feature.SIGNALS,),
        reads="_original_handlers",
        sets="received_sigterm",
    ),
    Row(
        "torch.utils.data._utils.signal_handling",
        "Keep the workers alive until the fit is saved.",
        (Feature.SIGNALS,),
        patches="_set_worker_signal_handlers",
    ),
    Row(
        "torch:Tensor",
        "Tell whether an optimizer runs within backward, so that a failed step has changed the weights.",
        (Feature.SAVING, Feature.SKIPPING),
        reads="_post_accumulate_grad_hooks",
    ),
    # Resuming
    Row(
        "lightning.pytorch.trainer.connectors.checkpoint_connector:_CheckpointConnector",
        "Choose the checkpoint, load it piece by piece, and add to each one that is saved.",
        (Feature.POSITION,),
        reads="_user_managed _loaded_checkpoint resume_start resume_end restore_datamodule restore_callbacks "
        "restore_optimizers",
        sets="_ckpt_path",
        patches="_restore_modules_and_callbacks dump_checkpoint",
    ),
    Row(
        "lightning.pytorch.trainer.trainer:Trainer",
        "Seal your own checkpoints, and see on the stack what the fit was given.",
        (Feature.POSITION,),
        reads="_fit_impl",
        patches="save_checkpoint",
    ),
    Row(
        "lightning.pytorch.strategies.strategy:Strategy",
        "Act once the optimizers are made.",
        (Feature.POSITION,),
        patches="setup",
    ),
    Row(
        "lightning.pytorch.loops.fit_loop:_FitLoop",
        "Follow the loaders, and restart the loop at a position.",
        (Feature.POSITION,),
        reads="_data_source _should_reload_train_dl on_iteration_done on_advance_start",
        sets="_restart_stage _resuming_from_checkpoint _last_train_dl_reload_epoch _combined_loader_states_to_load",
        patches="setup_data _load_combined_loader_states reset on_run_start on_run_end",
    ),
    Row(
        "lightning.pytorch.loops.fit_loop:RestartStage",
        "Restart the loop within an epoch.",
        (Feature.POSITION,),
        reads="RESTARTED_MID_EPOCH",
    ),
    Row(
        "lightning.pytorch.loops.training_epoch_loop:_TrainingEpochLoop",
        "Act before an epoch's batches, and before each of them.",
        (Feature.POSITION,),
        reads="_results",
        sets="_skip_next_val",
        patches="on_run_start advance",
    ),
    Row(
        "lightning.pytorch.loops.evaluation_loop:_EvaluationLoop",
        "Follow the validation loaders.",
        (Feature.POSITION,),
        patches="setup_data",
    ),
    Row(
        "lightning.pytorch.loops.fetchers:_PrefetchDataFetcher",
        "Restore what Lightning has fetched ahead.",
        (Feature.POSITION,),
        reads="length iterator",
        sets="fetched batches done prefetch_batches",
    ),
    Row(
        "lightning.pytorch.loops.fetchers",
        "Tell that the step takes the iterator.",
        (Feature.POSITION,),
        reads="_DataLoaderIterDataFetcher",
    ),
    Row(
        "lightning.pytorch.utilities.combined_loader:CombinedLoader",
        "Stand between Lightning and each loader.",
        (Feature.POSITION,),
        reads="_mode _limits",
        sets="_iterator",
        patches="_flattened",
    ),
    Row(
        "lightning.pytorch.utilities.combined_loader:_MaxSizeCycle",
        "Restore which loaders have run out.",
        (Feature.POSITION,),
        reads="iterables",
        sets="_consumed",
    ),
    Row(
        "lightning.pytorch.utilities.combined_loader",
        "Make a combined loader's iterator.",
        (Feature.POSITION,),
        reads="_SUPPORTED_MODES",
    ),
    Row(
        "lightning.pytorch.trainer.connectors.logger_connector.result:_ResultCollection",
        "Restore what an epoch's metrics have added up.",
        (Feature.POSITION,),
        patches="update_metrics",
    ),
    Row(
        "lightning.pytorch.trainer.connectors.logger_connector.logger_connector:_LoggerConnector",
        "Restore the metrics that schedulers and callbacks monitor.",
        (Feature.POSITION,),
        sets="_callback_metrics",
    ),
    Row(
        "lightning.pytorch.callbacks.model_checkpoint:ModelCheckpoint",
        "Go on in the same folder, at the same intervals.",
        (Feature.POSITION,),
        reads="_find_last_checkpoints",
        sets="dirpath _last_time_checked",
    ),
    Row(
        "lightning.pytorch.core.mixins.hparams_mixin:HyperparametersMixin",
        "Leave Lightning's attributes out of a fit's identity.",
        (Feature.POSITION,),
        reads="_hparams _hparams_initial",
    ),
    Row(
        "lightning.pytorch.core.module:LightningModule",
        "Leave Lightning's attributes out of a fit's identity and its state.",
        (Feature.POSITION,),
        reads="_trainer _current_fx_name",
    ),
    Row(
        "lightning.pytorch.cli:SaveConfigCallback",
        "Let LightningCLI overwrite the config that this job has saved.",
        (Feature.POSITION,),
        sets="setup overwrite",
    ),
    Row(
        "lightning.fabric.plugins.io.torch_io",
        "Map a checkpoint into memory, which Lightning reads whole.",
        (Feature.POSITION,),
        patches="pl_load",
    ),
    Row(
        "torch.utils.data:DataLoader",
        "Follow a loader's indices and its workers' generators.",
        (Feature.POSITION, Feature.RECYCLING),
        reads="_index_sampler _auto_collation",
        sets="_iterator",
        patches="_get_iterator sampler batch_sampler collate_fn worker_init_fn generator",
    ),
    Row(
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter",
        "Stop workers, and start new ones in the middle of a pass.",
        (Feature.POSITION, Feature.RECYCLING),
        reads="_shutdown _shutdown_workers _num_workers _prefetch_factor _try_put_index _worker_queue_idx_cycle",
        sets="_sampler_iter _num_yielded _process_data",
    ),
    Row(
        "lightning.pytorch.trainer.trainer:Trainer",
        "Save what a hook may change in Lightning's own objects.",
        (Feature.STATE,),
        sets="_default_root_dir",
    ),
    Row(
        "lightning.pytorch.loops.fit_loop:_FitLoop",
        "Restore a validation interval that is a time. The Trainer has its clock.",
        (Feature.STATE,),
        sets="_last_val_time",
    ),
    Row(
        "lightning.pytorch.loops.evaluation_loop:_EvaluationLoop",
        "Save what a hook may change in Lightning's own objects.",
        (Feature.STATE,),
        sets="_results _data_source _max_batches _last_val_dl_reload_epoch",
    ),
    Row(
        "lightning.pytorch.loops.optimization.automatic:_AutomaticOptimization",
        "Save what a hook may change in Lightning's own objects.",
        (Feature.STATE,),
        sets="_skip_backward",
    ),
    Row(
        "lightning.pytorch.trainer.connectors.logger_connector.logger_connector:_LoggerConnector",
        "Save what a hook may change in Lightning's own objects.",
        (Feature.STATE,),
        sets="_logged_metrics _progress_bar_metrics _first_loop_iter _current_fx",
    ),
    Row(
        "lightning.pytorch.strategies.ddp:DDPStrategy",
        "Save what a hook may change in Lightning's own objects.",
        (Feature.STATE,),
        sets="_optimizers _lightning_optimizers _ddp_comm_state",
    ),
    Row(
        "lightning.pytorch.loops.loop",
        "Leave the loops' other attributes out of the saved state.",
        (Feature.STATE,),
        reads="_Loop",
    ),
    Row(
        "lightning.fabric.loggers.csv_logs",
        "Leave a logger's writer out of the saved state.",
        (Feature.STATE,),
        reads="_ExperimentWriter",
    ),
    Row(
        "torch:Tensor",
        "Save a tensor's hooks, and tell whether it has changed.",
        (Feature.STATE,),
        reads="_backward_hooks _post_accumulate_grad_hooks _version _is_view _make_subclass",
    ),
    Row(
        "torch.serialization",
        "Under `guardtrain run`, see the files that `torch.save` opens. This lasts as long as the process.",
        (Feature.STATE,),
        sets="_open_zipfile_writer",
    ),
    Row(
        "lightning.fabric.loggers.csv_logs:CSVLogger",
        "Under `guardtrain run`, give a logger its earlier version. This lasts as long as the process.",
        (Feature.LOGGER_RUN,),
        sets="_get_next_version",
    ),
    Row(
        "lightning.fabric.loggers.tensorboard:TensorBoardLogger",
        "Under `guardtrain run`, give a logger its earlier version. This lasts as long as the process.",
        (Feature.LOGGER_RUN,),
        sets="_get_next_version",
    ),
    Row(
        "lightning.pytorch.loggers.tensorboard:TensorBoardLogger",
        "Under `guardtrain run`, give a logger its earlier version. This lasts as long as the process.",
        (Feature.LOGGER_RUN,),
        sets="_get_next_version",
    ),
    Row(
        "lightning.fabric.loggers.csv_logs:_ExperimentWriter",
        "Under `guardtrain run`, have a writer see an earlier attempt's rows. This lasts as long as the process.",
        (Feature.LOGGER_RUN,),
        sets="_check_log_dir_exists",
    ),
    Row(
        "lightning.pytorch.loggers.csv_logs:CSVLogger",
        "Keep the logger in one run across restarts.",
        (Feature.LOGGER_RUN,),
        sets="_root_dir _save_dir _name _version _experiment",
    ),
    Row(
        "lightning.pytorch.loggers.tensorboard:TensorBoardLogger",
        "Keep the logger in one run across restarts.",
        (Feature.LOGGER_RUN,),
        sets="_root_dir _name _version _experiment",
    ),
    Row(
        "lightning.fabric.loggers.csv_logs:_ExperimentWriter",
        "Add rows to the first attempt's file.",
        (Feature.LOGGER_RUN,),
        sets="log_dir metrics_file_path metrics_keys metrics",
    ),
    Row(
        "lightning.pytorch.loggers.wandb:WandbLogger",
        "Keep the logger in one run across restarts.",
        (Feature.LOGGER_RUN,),
        sets="_wandb_init _id _experiment",
    ),
    Row(
        "lightning.pytorch.loggers.mlflow:MLFlowLogger",
        "Keep the logger in one run across restarts.",
        (Feature.LOGGER_RUN,),
        reads="_log_batch_kwargs",
        sets="_run_id _experiment_id",
    ),
    Row(
        "torch._C",
        "Read a tensor without running its subclass's code.",
        (Feature.STATE,),
        reads="DisableTorchFunctionSubclass",
    ),
    # Skipping a batch
    Row(
        "lightning.pytorch.loops.optimization.automatic:_AutomaticOptimization",
        "Catch a failed allocation within the optimizer's closure.",
        (Feature.SKIPPING,),
        patches="_make_closure",
    ),
    Row(
        "lightning.pytorch.loops.optimization.automatic:Closure",
        "End a closure that has failed.",
        (Feature.SKIPPING,),
        reads="_zero_grad_fn _result",
    ),
    Row(
        "lightning.pytorch.plugins.precision.precision:Precision",
        "Tell where a batch has failed, and clip no step that lacks gradients.",
        (Feature.SKIPPING,),
        patches="backward _clip_gradients",
    ),
    Row(
        "lightning.pytorch.core.module:LightningModule",
        "Leave the hook that has failed.",
        (Feature.SKIPPING,),
        sets="_current_fx_name",
    ),
    Row(
        "torch.nn.parallel:DistributedDataParallel",
        "Do a rank's part in the collectives of a batch that it has lost.",
        (Feature.SKIPPING,),
        reads="_use_python_reducer _delay_all_reduce_params _join_config _post_forward",
        patches="_run_ddp_forward",
    ),
    Row(
        "torch.distributed:Reducer",
        "Tell whether DDP is ready for another batch.",
        (Feature.SKIPPING,),
        reads="_check_reducer_finalized",
    ),
    Row(
        "torch.distributed:ProcessGroup",
        "Count a step's own collectives.",
        (Feature.SKIPPING,),
        reads="_get_sequence_number_for_group",
    ),
    Row("torch.distributed.distributed_c10d", "List the process groups.", (Feature.SKIPPING,), reads="_world"),
    # Compiling
    Row(
        "torch.nn:Module",
        "Put compiled code on a model without changing its keys or its pickles.",
        (Feature.COMPILING,),
        reads="_call_impl",
        patches="_compiled_call_impl forward",
    ),
    Row(
        "torch.nn.modules.module",
        "Tell whether a model has a `forward` of its own.",
        (Feature.COMPILING,),
        reads="_forward_unimplemented",
    ),
    Row(
        "lightning.pytorch.core.module:LightningModule",
        "Keep logging out of compiled code.",
        (Feature.COMPILING,),
        patches="log log_dict",
    ),
    Row(
        "torch",
        "Make the backend that `torch.compile` would.",
        (Feature.COMPILING,),
        reads="_TorchCompileInductorWrapper _TorchCompileWrapper",
    ),
    Row(
        "torch._dynamo.eval_frame",
        "Find compiled code, forget it, and read the stance.",
        (Feature.COMPILING,),
        reads="OptimizedModule DisableContext cached_backends reset_code _stance",
    ),
    Row(
        "torch._dynamo.eval_frame",
        "Keep dynamo out of the guard's own functions.",
        (Feature.COMPILING, Feature.DIAGNOSIS, Feature.TRACING),
        reads="skip_code",
    ),
    Row(
        "torch._dynamo.eval_frame:OptimizedModule",
        "Find the module within a compiled one.",
        (Feature.COMPILING,),
        reads="_orig_mod dynamo_ctx",
    ),
    Row(
        "torch._dynamo.eval_frame:_TorchDynamoContext",
        "Tell a compiled function.",
        (Feature.COMPILING,),
        reads="_torchdynamo_orig_callable",
    ),
    Row(
        "torch._dynamo.eval_frame:DisableContext",
        "Tell a compiled function.",
        (Feature.COMPILING,),
        reads="_torchdynamo_disable",
    ),
    Row(
        "torch._dynamo.convert_frame:ConvertFrame",
        "Finish a frame in eager when it fails to compile.",
        (Feature.COMPILING,),
        patches="__call__",
    ),
    Row(
        "torch._dynamo.exc",
        "Let dynamo's own exceptions through.",
        (Feature.COMPILING,),
        reads="RestartAnalysis SkipFrame exceptions_allowed_to_be_fallback TorchDynamoException "
        "FailOnRecompileLimitHit",
    ),
    Row(
        "torch._dynamo.utils",
        "Count graphs, and tell why code recompiles or fails.",
        (Feature.COMPILING, Feature.DIAGNOSIS),
        reads="counters guard_failures get_compilation_metrics cumulative_time_spent_ns",
    ),
    Row(
        "torch._dynamo.convert_frame",
        "Make changing shapes dynamic, and measure what a compilation keeps.",
        (Feature.COMPILING,),
        patches="_compile",
    ),
    Row(
        "torch._dynamo.utils:CleanupManager",
        "Find the graphs, and put a stand-in in each one's place while a diagnosis measures their calls.",
        (Feature.COMPILING,),
        reads="instance",
    ),
    Row(
        "torch._dynamo.config",
        "Change how a frame is compiled, only while it is.",
        (Feature.COMPILING,),
        sets="suppress_errors automatic_dynamic_shapes error_on_recompile",
    ),
    Row(
        "torch._functorch.config",
        "Compile backward with forward, so that it fails with forward too.",
        (Feature.COMPILING,),
        sets="donated_buffer",
    ),
    Row(
        "torch._functorch.config",
        "Compile backward with forward, so that it fails with forward too.",
        (Feature.COMPILING,),
        sets="force_non_lazy_backward_lowering",
        is_optional=True,
    ),
    Row(
        "torch._C._dynamo.eval_frame",
        "Tell whether compiled code is running, and keep dynamo out of the guard.",
        (Feature.COMPILING, Feature.DIAGNOSIS, Feature.TRACING),
        reads="get_eval_frame_callback set_eval_frame",
    ),
    Row("torch._inductor", "List the modes of `torch.compile`.", (Feature.COMPILING,), reads="list_mode_options"),
    Row(
        "torch._inductor.cudagraph_trees:MarkStepBox",
        "Mark each batch for CUDA graphs.",
        (Feature.COMPILING,),
        sets="mark_step_counter",
    ),
    Row(
        "torch._inductor.cudagraph_trees",
        "Keep the outputs of CUDA graphs valid when their pools are freed.",
        (Feature.COMPILING,),
        reads="get_manager ExecutionState",
    ),
    Row(
        "torch._inductor.cudagraph_trees:CUDAGraphTreeManager",
        "Keep the outputs of CUDA graphs valid when their pools are freed.",
        (Feature.COMPILING,),
        reads="apply_checkpoint_execution_state_in_allocator",
    ),
    Row(
        "torch._inductor.cpp_builder",
        "Name the compiler in `guardtrain doctor`.",
        (Feature.COMPILING,),
        reads="get_cpp_compiler",
        is_optional=True,
    ),
    Row(
        "torch._C",
        "Tell whether a dispatch mode or a backward pass is running.",
        (Feature.COMPILING, Feature.TRACING),
        reads="_len_torch_dispatch_stack _is_tracing _current_graph_task_id",
    ),
    # Diagnosing and tracing
    Row(
        "torch._dynamo.eval_frame:OptimizedModule",
        "Tell that a holder lies within a backend. Lightning adds this attribute.",
        (Feature.DIAGNOSIS,),
        reads="_compile_kwargs",
        is_optional=True,
    ),
    Row(
        "torch:Tensor",
        "Find the storages that hold a tensor's bytes.",
        (Feature.DIAGNOSIS, Feature.TRACING, Feature.CHECKPOINT_SIZE, Feature.CONTENTS, Feature.SPILLING),
        reads="_base _is_view _indices _values",
    ),
    Row("torch:Tensor", "Read how many references a tensor has.", (Feature.SPILLING,), reads="_cdata"),
    Row(
        "torch:UntypedStorage",
        "Count each storage once.",
        (Feature.DIAGNOSIS, Feature.TRACING, Feature.CHECKPOINT_SIZE, Feature.CONTENTS, Feature.SPILLING),
        reads="_cdata",
    ),
    Row(
        "torch._C",
        "Weigh a tensor without running its subclass's code.",
        (Feature.DIAGNOSIS, Feature.TRACING, Feature.CHECKPOINT_SIZE, Feature.CONTENTS, Feature.SPILLING),
        reads="_has_storage DisableTorchFunction",
    ),
    Row(
        "torch._C",
        "Tell how many tensors share a storage, and whether you record CUDA allocations.",
        (Feature.DIAGNOSIS,),
        reads="_storage_Use_Count _cuda_isHistoryEnabled",
        is_optional=True,
    ),
    Row(
        "torch.nn:Module",
        "Name a module's members as its attributes.",
        (Feature.DIAGNOSIS,),
        reads="_modules _parameters _buffers",
    ),
    Row("torch.utils._pytree", "Find the tensors in a module's arguments.", (Feature.DIAGNOSIS,), reads="tree_leaves"),
    Row(
        "torch.autograd",
        "Tell which line made an autograd node.",
        (Feature.DIAGNOSIS, Feature.TRACING),
        reads="_get_sequence_nr",
    ),
    Row(
        "torch._C",
        "Follow the autograd graph.",
        (Feature.DIAGNOSIS, Feature.TRACING),
        reads="_current_autograd_node _functions",
    ),
    Row(
        "torch.autograd.graph:Node",
        "Tell in which order autograd nodes were made.",
        (Feature.DIAGNOSIS, Feature.TRACING),
        reads="_sequence_nr",
        is_optional=True,
    ),
    Row(
        "torch.autograd.graph",
        "Tell from the stack that backward is running.",
        (Feature.DIAGNOSIS,),
        reads="_engine_run_backward",
    ),
    Row(
        "torch._C._distributed_c10d",
        "Tell that collectives pile up.",
        (Feature.DIAGNOSIS,),
        reads="_get_work_registry_size",
        is_optional=True,
    ),
    Row(
        "torch:Tensor",
        "Count what a tensor's hooks hold.",
        (Feature.DIAGNOSIS,),
        reads="_backward_hooks _post_accumulate_grad_hooks",
    ),
    Row("torch._C._autograd", "Stay out of the way of a profiler.", (Feature.DIAGNOSIS,), reads="_profiler_enabled"),
    Row(
        "torch.cuda.memory",
        "Record CUDA allocations for a few steps.",
        (Feature.DIAGNOSIS, Feature.SNAPSHOT, Feature.LOOK_AHEAD),
        reads="_record_memory_history _snapshot",
    ),
    Row(
        "torch._C",
        "End that recording when you begin one. Only a CUDA build has these.",
        (Feature.DIAGNOSIS, Feature.LOOK_AHEAD),
        patches="_cuda_record_memory_history _cuda_record_memory_history_legacy",
        is_optional=True,
    ),
    Row(
        "torch._C",
        "Read a device's peak just before you reset it.",
        (Feature.DEVICE,),
        patches="_cuda_resetPeakMemoryStats _xpu_resetPeakMemoryStats _accelerator_resetPeakStats",
        is_optional=True,
    ),
    Row(
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter",
        "Find a loader's workers.",
        (Feature.DIAGNOSIS,),
        reads="_workers _index_queues",
    ),
    Row("torch.utils.data.dataloader", "Find a loader's workers.", (Feature.DIAGNOSIS,), reads="_BaseDataLoaderIter"),
    Row(
        "torch.utils.data._utils.worker",
        "Find a worker's dataset on its stack.",
        (Feature.DIAGNOSIS,),
        reads="_worker_loop",
    ),
    Row(
        "multiprocessing.queues:Queue",
        "Ask a worker to diagnose itself, and count its batches.",
        (Feature.DIAGNOSIS,),
        patches="put get",
    ),
    Row("torch._C", "Take a dispatch mode off from under others.", (Feature.TRACING,), reads="_get_dispatch_stack_at"),
    Row(
        "torch._ops", "Trace `cond` and `flex_attention` in older torch.", (Feature.TRACING,), reads="_higher_order_ops"
    ),
    Row(
        "torch.utils._python_dispatch",
        "See operators as they run.",
        (Feature.TRACING, Feature.SAVING),
        reads="TorchDispatchMode",
    ),
    # Ranks
    Row("torch.distributed.distributed_c10d", "Reach the job's store.", (Feature.RANKS,), reads="_get_default_store"),
)

PATCHED_NAMES = frozenset(name for row in TABLE for name in row.patches.split())
