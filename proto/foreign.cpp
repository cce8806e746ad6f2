#include "proto/foreign.h"

#include <algorithm>
#include <array>

#include "base/names.h"
#include "base/text.h"

namespace lockstep {
namespace {

struct Advice {
  std::string_view patterns;  // in lower case
  std::string_view text;
};

constexpr auto kAdvice = std::to_array<Advice>({
    // These names concern hardware and distribution strategies.
    {"tpu tpu_* *_tpu_* use_optimized_kwargs pjrt_distributed device=tpu device=xla "
     "distribution_strategy=tpu",
     "there is no TPU or XLA back end; use --device cuda or cpu"},
    {"*hpu* multi_hls_ips bf16_config_path", "there is no Habana HPU back end; use --device cuda or cpu"},
    {"distribution_strategy=parameter_server* num_ps ps_*",
     "there is no parameter server: every rank holds the model; use --distribution_strategy mirrored"},
    {"num_cores_per_replica default_shard_dim *model_parallel*",
     "there is no model parallelism: every rank holds the whole model; --shard_update splits the optimizer"},
    {"num_gpus ngpu num_cores ddp local_rank", "start a rank for each device, as in mpirun -np 4 trainer"},
    {"np nproc* max?restarts min?np hostfile detach",
     "it is the launcher's, so put it before the program, as in trainrun -np 2 trainer (in fit, nproc=2)"},
    {"criterion loss_fn", "give lockstep.fit or lockstep.export a loss="},
    {"worker_hosts task_index", "name the hosts with trainrun --hostfile, or mpirun -H"},
    {"all_reduce_alg=ring all_reduce_alg=hierarchical_copy", "use auto, nccl, mpi or hierarchical"},
    {"num_packs", "use --bucket_mb"},
    {"enable_xla run_eagerly *_tf_while_loop *_tf_function",
     "there is no XLA; see --compile and --cuda_graphs"},
    {"batchnorm_spatial_persistent", "use --cudnn_autotune"},
    {"gpu_thread_mode per_gpu_thread_count *_op_parallelism_threads", "use --num_threads"},
    {"dtype=bf16 dtype=fp16 dtype=bfloat16 dtype=float16", "use --mixed_precision_dtype bfloat16 or float16"},
    {"dtype=fp32", "use float32"},
    {"mixed_precision_dtype=float32", "use none"},
    {"use_sync_bn", "use --sync_batchnorm"},

    // These names concern configuration and modes.
    {"gin_file", "there is no Gin; use --config_file"},
    {"gin_params", "there is no Gin; use --params_override"},
    {"mode=train_and_validate eval", "use --mode train_and_eval, which is the default"},
    {"test_only_at_end", "use --mode train_and_post_eval"},
    {"warmup_data_loading", "use --mode bench_data"},
    {"dry_run", "use --train_steps 1, or --print_config"},
    {"mode=serial mode=concurrent mode=mps mode=mig mode=hfta algorithm",
     "use --mode tune, with --search and --max_array_size"},
    {"debug profile profile_epoch profile_logdir profile_duration_ms",
     "use --profile_step and --profile_steps, --metrics_debug, or trainrun profile"},
    {"steps_per_loop async_closures", "use --log_steps and --steps_in_flight"},
    {"convergence_test", "every array writes convergence.csv; --log_steps 1 gives it a row per step"},
    {"best_checkpoint_export_subdir",
     "the best weights are in export/best; see --best_checkpoint_eval_metric"},
    {"validation_summary_subdir", "summaries are in tensorboard/ under --model_dir"},
    {"preemption_on_demand_checkpoint",
     "TERM and USR1 always save a checkpoint; see also --checkpoint_seconds"},
    {"recovery_begin_steps", "use --recovery_max_trials and --loss_upper_bound"},
    {"manualseed", "use --seed"},

    // These names concern models, weights and training recipes.
    {"use_torchvision",
     "--model resnet18 --stem imagenet is torchvision's; export any other with lockstep.export"},
    {"version", "use --model mobilenet_v2, mobilenet_v3_small or mobilenet_v3_large"},
    {"save_init_model",
     "--seed or --init_seed fixes the first weights; or save your own, for --init_checkpoint"},
    {"model=alexnet model=densenet* model=inception* model=squeezenet* model=vgg*",
     "export torchvision's with lockstep.export, and pass --model FILE.pt2"},
    {"experiment=resnet*", "use --experiment cifar10 or imagenet, with --model and --stem"},
    {"load_init_model", "use --init_checkpoint, which every member of an array starts from"},
    {"netd netg",
     "use --init_checkpoint: one file holds generator.* and discriminator.*; see --init_exclude"},
    {"serial_num", "name the modules with --unfused, as in --unfused 'layer1.*'"},
    {"nhid", "use --feed_forward_size, or --width"},
    {"max_token", "use --iters_per_epoch to shorten an epoch, and --vocab_size"},
    {"optimizer_config learning_rate warmup",
     "use --optimizer, --lr, --lr_scheduler_type and --warmup_steps"},
    {"optimizer=lars optimizer=adagrad optimizer=slide optimizer=adafactor",
     "trainer --list names the optimizers"},
    {"lr_scheduler_type=warmupandexponentialdecayscheduler", "use staircase, with --warmup_steps"},
    {"lr_scheduler_type=stepwise lr_scheduler_type=exponential", "use step, with --step_size and --gamma"},
    {"lr_scheduler_type=power* lr_scheduler_type=step_cosine*", "use polynomial or cosine"},
    {"lr_scheduler_type=reduce* lr_scheduler_type=plateau?*", "use plateau"},
    {"lr_scheduler_type=warmup_stable_decay", "use wsd"},
    {"pct_start", "use --warmup_ratio"},
    {"ema model_ema model_ema_decay", "use --ema_decay"},
    {"model_ema_warmup", "use --ema_warmup"},
    {"mixup_alpha cutmix_alpha", "use --mixup and --cutmix"},
    {"reprob random_erase", "use --random_erasing"},
    {"aa auto_augment", "use --trivial_augment, or any other policy in a Dataset for lockstep.fit"},
    {"steps_per_epoch total_steps",
     "use --iters_per_epoch and --train_steps; to anneal tasks, --anneal_epochs"},
    {"alpha", "for RMSprop, use --rho; to sample tasks, raise the --task_weights to that power"},
    {"task_routines task_name task_config", "use --experiment multitask with --tasks"},
    {"task_weight", "use --task_weights"},
    {"trainer_type", "use --task_sampler"},
    {"task_sampler=annealing", "use annealed"},

    // These names come from Hugging Face's Trainer.
    {"bf16 fp16", "use --mixed_precision_dtype bfloat16 or float16"},
    {"fsdp fsdp_* deepspeed", "every rank holds the whole model; --shard_update splits the optimizer"},
    {"callbacks", "it is an argument of lockstep.fit, and no setting"},
    {"sampler batch_sampler", "lockstep.fit takes sampler=, or a DataLoader that has one"},

    // These names concern data.
    {"train_data validation_data input_path", "use --datadir, --global_batch_size and --validation_fraction"},
    {"dataset_type classes",
     "the format is recognised from --datadir, and LMDB is not read; see --fake_data"},
    {"drop_remainder", "use --drop_last"},
    {"eval_steps", "use --validation_steps"},
    {"test_set_batch_size test_batch_size", "use --eval_batch_size"},
    {"feature_shape", "a clip's shape comes from the data; see --num_frames and --image_size"},
    {"tidy", "data is never deleted; remove --datadir yourself"},
    {"tf_data_service workers persistent_workers host_to_device_transfer_threads dataset_num_private_threads",
     "each rank loads its own share; use --num_workers"},
    {"prefetch_factor loader_prefetch_size device_prefetch_size", "use --prefetch_batches"},
});

}  // namespace

void refuse_foreign(std::string_view name, std::string_view shown) {
  const std::string lower = to_lower(name);
  for (const auto& [patterns, text] : kAdvice) {
    if (std::ranges::any_of(split(patterns, " "),
                            [&](const std::string& pattern) { return matches(lower, pattern); }))
      throw bad_input("{} is not supported: {}", shown, text);
  }
}

}  // namespace lockstep
