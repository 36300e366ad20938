task: "audio.classify"
# A folder (flat, by class, or with train/, val/ and test/) or a label table.
data: "${run}/data"
# The table's column of labels. null finds it by its usual names.
label: null
# The table's column of files. null finds it by its usual names.
path_column: null
# The table's column of groups, such as people, that a held-out split never divides.
group_column: null
# Use the label tables and split lists inside a folder. false reads its subfolders alone.
tables: true
# The share of labelled recordings that is kept for validation, where there is no val split.
holdout: 0.2
# cnn, efficientnet, or a pretrained Whisper or wav2vec 2.0: its folder, or its name on Hugging
# Face, such as openai/whisper-tiny.
encoder: cnn
# For cnn: the channels of each convolution.
channels: 2
# For cnn: the length of an embedding. That of efficientnet is 1280.
width: 8
# For cnn: between its linear layers.
dropout: 0.3
# Recordings are resampled to this many Hz.
sample_rate: 16000
# The lowest and highest frequency that the model hears, in Hz. null is from 60 to just under half
# the sample rate.
band: null
# The seconds that the encoder sees at once. null is init_from's, or else 0.95; with whole_clips,
# the longest training recording.
window: null
# The seconds from one frame of the spectrogram to the next. null is 0.01, and less in proportion
# for a window under 0.95.
hop: null
# Train on whole recordings, padded with silence, and embed each in one piece instead of averaging
# over windows. null is as init_from has it, or else false.
whole_clips: null
# Train the head alone. The encoder stays as it is, BatchNorm statistics too.
frozen: false
# A file may have several labels, or none: in one cell, in several rows or in a column each.
multilabel: false
# Learn a quantity instead of classes.
regression: false
# Each row of the table is an event, from start to end. null does so unless the files are already
# cut to those times.
events: null
# Predict events with their times, instead of each file's labels.
timeline: false
# The probability from which an event, or one of several labels, counts as present.
threshold: 0.5
# How many folds cross-validation has, unless the table has a fold column. The name of a column,
# such as speaker, leaves out each of its values in turn.
folds: 5
# Test on this fold, from 0. cross-validate sets it.
fold: null
# Refuse classes that look like quantities, lists or captions.
check_labels: true
# Set from the data. For import: their names in order, or a file or folder of them. Where each
# class has a column: the columns to read.
classes: [high, low]
# Set from the data, for regression.
label_mean: 0.0
# Set from the data, for regression.
label_deviation: 1.0
# Set from the data: a fingerprint of the files that the run was started with.
trained_on: f263c0253ea00069f82a643b017ab25c
# Take the head of init_from too. null does so from a run with the same classes.
keep_head: null
# Set from a pretrained encoder, so that the run needs no network afterwards.
architecture: null
# level varies loudness, tone colour, noise and tempo, and with multilabel overlays recordings of
# one class. none suits labels about those. A pretrained encoder gets none.
views: level
# One of the task's named sets of settings.
preset: null
# Decides the initial weights, the data order, the augmentations and dropout.
seed: 0
# Samples in a step, over all processes. An epoch drops its incomplete last batch.
batch_size: 4
# The length of the run. Of steps and epochs, the one given last wins.
steps: 8
# The length of the run, in passes over the training data.
epochs: null
optimizer:
  # adamw decays the weights apart from the gradient; the others add the decay to it.
  name: adam
  # The peak learning rate.
  lr: 0.001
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
  warmup: "5%"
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
  keep: 1
  # Also save at each multiple of this duration, and keep those permanently.
  keep_every: null
evaluate:
  # How often to validate. The last step always is; null means only then.
  every: null
  # Also validate before step 1, as a baseline. Those weights do not compete for the best.
  at_start: false
  # max:SCORE, min:SCORE or last. Where no validation gives a loss, the last weights are taken; if
  # you give min:loss or a patience yourself, those with the lowest training loss.
  best: "max:accuracy"
  # While training, validate on at most this many evenly spaced samples. The end uses all.
  samples: null
  # Finish early after this many validations in a row without a new best.
  patience: null
  # Samples in an evaluation batch. null is the training batch_size.
  batch_size: 16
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
  bad_samples: 10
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
