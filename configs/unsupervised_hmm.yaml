# An HMM that finds the states of a series, with a row for each step. An epoch is one step of Baum-Welch.
# To use your own file: gendisc fit --config unsupervised_hmm --data.train FILE
model:
  name: unsupervised_hmm
  states: 2
  numbers: real  # or counts, for Poisson emissions
data:
  sample: regimes
  holdout: 0
trainer:
  max_epochs: 500
  callbacks:
    - class_path: EarlyStopping
      init_args: {monitor: train_loss, min_delta: 1.0e-7, patience: 3}
