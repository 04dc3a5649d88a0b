# A CRF on top of a bidirectional LSTM.
# To use your own file: gendisc fit --config bilstm_crf --data.train FILE
model:
  name: bilstm_crf
  hidden_size: 100
data:
  sample: tagged_requests
  batch_size: 32
lr: 0.005
trainer:
  max_epochs: 5
  gradient_clip_val: 5
