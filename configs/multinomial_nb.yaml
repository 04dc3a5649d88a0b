# Naive Bayes on texts, or on a table of counts. One pass counts everything.
# To use your own file: gendisc fit --config multinomial_nb --data.train FILE
model:
  name: naive_bayes
  numbers: counts
  alpha: 1.0
data:
  sample: requests
  batch_size: 4096
trainer:
  max_epochs: 1
