# Logistic regression on texts or a table.
# To use your own file: gendisc fit --config logistic_regression --data.train FILE
model:
  name: logistic_regression
  l2: 1.0
data:
  sample: wine
  batch_size: 128
lr: 0.05
trainer:
  max_epochs: 30
