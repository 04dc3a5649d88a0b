# An HMM on handwritten dates. One pass counts everything.
model:
  class_path: gendisc_torch.training.GenerativeModule
  init_args:
    model:
      class_path: gendisc_torch.HMM
      init_args:
        transition_alpha: 0.1
        emission:
          class_path: gendisc_torch.emissions.Multinomial
          init_args:
            num_features: 32
            num_classes: 10
            alpha: 0.1
data:
  class_path: gendisc_torch.training.DatesDataModule
  init_args:
    sequences: true
trainer:
  max_epochs: 1
  devices: 1
  log_every_n_steps: 8
