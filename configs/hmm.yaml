# An HMM tagger. One pass counts everything.
# To use your own file: gendisc fit --config hmm --data.train FILE
model:
  name: hmm
  alpha: 0.1
data:
  sample: tagged_requests
  batch_size: 2048
trainer:
  max_epochs: 1
