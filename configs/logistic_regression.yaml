# Logistic regression on the digits of handwritten dates.
model:
  class_path: gendisc_torch.training.DiscriminativeModule
  init_args:
    model:
      class_path: gendisc_torch.LogisticRegression
      init_args:
        num_features: 32
        num_classes: 10
data:
  class_path: gendisc_torch.training.DatesDataModule
  init_args:
    sequences: false
trainer:
  max_epochs: 10
  devices: 1
  log_every_n_steps: 8
