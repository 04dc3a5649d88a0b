# Multinomial naive Bayes on the digits of handwritten dates. One pass counts everything.
model:
  class_path: gendisc_torch.training.GenerativeModule
  init_args:
    model:
      class_path: gendisc_torch.MultinomialNB
      init_args:
        num_features: 32
        num_classes: 10
        alpha: 0.1
data:
  class_path: gendisc_torch.training.DatesDataModule
  init_args:
    sequences: false
trainer:
  max_epochs: 1
  devices: 1
  log_every_n_steps: 8
