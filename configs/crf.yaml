# A feature CRF on handwritten dates.
model:
  class_path: gendisc_torch.training.DiscriminativeModule
  init_args:
    model:
      class_path: gendisc_torch.LinearCRF
      init_args:
        num_features: 32
        num_tags: 10
data:
  class_path: gendisc_torch.training.DatesDataModule
  init_args:
    sequences: true
trainer:
  max_epochs: 40
  devices: 1
  log_every_n_steps: 8
