# A CRF on the features of each word and its neighbours.
# To use your own file: gendisc fit --config crf --data.train FILE
model:
  name: crf
  l2: 0.2
data:
  sample: tagged_requests
  batch_size: 128
lr: 0.05
trainer:
  max_epochs: 10
