# Naive Bayes on a table of real values, with any categories and texts beside them. One pass counts everything.
# To use your own file: gendisc fit --config gaussian_nb --data.train FILE
model:
  name: naive_bayes
  numbers: real
  covariance: diag
  tied: false
data:
  sample: wine
  batch_size: 4096
trainer:
  max_epochs: 1
