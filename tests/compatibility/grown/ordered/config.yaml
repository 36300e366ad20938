task: "/project/grown.py:Ordered"
width: 3
# One of the task's named sets of settings.
preset: null
# Decides the initial weights, the data order, the augmentations and dropout.
seed: 0
# Samples in a step, over all processes. An epoch drops its incomplete last batch.
batch_size: 6
# The length of the run. Of steps and epochs, the one given last wins.
steps: 8
# The length of the run, in passes over the training data.
epochs: null
optimizer:
  # adamw decays the weights apart from the gradient; the others add the decay to it.
  name: adamw
  # The peak learning rate.
  lr: 0.05
  # By default only tensors of two or more dimensions decay.
  weight_decay: 0.0
  # For sgd and lars.
  momentum: 0.9
  # For sgd and lars: Nesterov's form of momentum.
  nesterov: false
  # For adamw and adam.
  betas: [0.9, 0.999]
  # For adamw and adam.
  eps: 1.0e-08
  # The trust coefficient of lars.
  trust: 0.001
  # The largest norm of the whole gradient. null is no clipping.
  clip_norm: null
  # The radius of sharpness-aware minimisation, around any optimiser. 0 is off.
  sam_rho: 0.0
  # The decay of a moving average of the weights, which evaluation and export then use.
  ema: null
  # When set, the learning rate is lr × batch_size / reference_batch.
  reference_batch: null
  # Always cut the batch into this many passes, and add them in order. The run then has the same
  # bits on any number of processes up to that many.
  passes: null
schedule:
  # How the learning rate falls after the warm-up.
  name: cosine
  # How long the learning rate rises linearly to its peak.
  warmup: 0
  # Where the warm-up starts, as a share of the peak.
  start: 0.0
  # Where cosine and linear end, and plateau stops falling, as a share of the peak.
  floor: 0.0
  # For cosine and linear: hold the peak, and fall only over this last part of the run. The
  # checkpoint where that begins is kept.
  decay: null
  # For step: after each of these, the learning rate is multiplied by factor.
  milestones: ["50%", "75%"]
  # For step and plateau.
  factor: 0.1
  # For plateau: the validation score that should improve, as min:SCORE or max:SCORE.
  metric: "min:loss"
  # For plateau: how often that score is measured, on all the validation data.
  every: "1ep"
  # For plateau: how many measurements in a row may fail to improve. The next lowers the rate.
  patience: 10
# Start from these weights: a run folder, a checkpoint, safetensors or a PyTorch file.
init_from: null
# auto is bf16 on a GPU that has it, fp16 on an older one, and fp32 elsewhere.
precision: auto
# The run folder. null is runs/<task>-<hash of what is computed>.
run: null
# Training processes on this machine. auto is one for each GPU, but no more than the batch can be
# divided among. A demo takes one.
processes: auto
# Data-loading workers for each process.
workers: auto
# The most samples in one forward pass. auto halves it when memory runs out.
microbatch: auto
# auto, cpu, cuda, cuda:N or mps. auto is cuda where there is a GPU, else cpu. If PyTorch cannot
# use the GPU, auto warns and takes the cpu.
device: auto
# Use only repeatable kernels. An exact resume on a GPU needs true; auto is false there, unless
# the run has optimizer.passes.
deterministic: auto
# Use torch.compile. auto does on a GPU, when the run is long enough to repay it, unless it has
# optimizer.passes or is sharded.
compile: auto
# Run the whole step as one CUDA graph. auto falls back, with the reason, where it cannot.
cuda_graph: auto
# Stop, resumably, once this step is done. Not remembered by the run.
stop_after: null
# Stop, resumably, before this time is up. Not remembered by the run.
time_limit: null
checkpoint:
  # A duration or a time. A run also saves when it stops, ends or reaches a new best.
  every: "10min"
  # How many of the newest checkpoints stay. The best one always does.
  keep: 2
  # Also save at each multiple of this duration, and keep those permanently.
  keep_every: null
evaluate:
  # How often to validate. The last step always is; null means only then.
  every: null
  # Also validate before step 1, as a baseline. Those weights do not compete for the best.
  at_start: false
  # max:SCORE, min:SCORE or last. Where no validation gives a loss, the last weights are taken; if
  # you give min:loss or a patience yourself, those with the lowest training loss.
  best: "min:loss"  # the default
  # While training, validate on at most this many evenly spaced samples. The end uses all.
  samples: null
  # Finish early after this many validations in a row without a new best.
  patience: null
  # Samples in an evaluation batch. null is the training batch_size.
  batch_size: null
log:
  # How often a training step is written to metrics.jsonl.
  every: 1
  # Write TensorBoard events to the run's tensorboard/ folder.
  tensorboard: false
  # Log to Weights & Biases: true, or the name of a project.
  wandb: false
  # How often TensorBoard and W&B get a histogram of each trained tensor and of its gradient. true
  # is every 5% of the run.
  histograms: false
  # Write a PyTorch profiler trace of a few steps to the run's profile.json.
  profile: false
faults:
  # How many distinct unreadable training samples are replaced by others.
  bad_samples: 0
  # This many non-finite steps in a row fail the run.
  bad_steps: 10
  # A process that stops answering, or waits for a batch, for this long ends the job.
  timeout: "10min"
slurm:
  # null is the cluster's default.
  partition: null
  # The account to charge.
  account: null
  # The limit of one allocation. The job requeues itself until the run is finished.
  time: "4h"
  # How long before the limit the job is told to save.
  warning: "2min"
  # How many machines.
  nodes: 1
  # GPUs on each node. Each gets one process.
  gpus: 0
  # CPU cores for each process. Set it with gpus, so that the data workers have cores.
  cpus: null
  # Memory on each node, as sbatch takes it: 64G.
  memory: null
  # Shell lines that run before training, such as module load cuda.
  setup: []
  # More sbatch options, such as --qos=long.
  options: []
