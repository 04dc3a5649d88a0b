# A CRF on a grid, which labels each pixel of an image.
# To use your own file: gendisc fit --config grid_crf --data.train FILE.npz
model:
  name: grid_crf
  objective: likelihood
data:
  sample: noisy_digits
  batch_size: 16
lr: 0.1
trainer:
  max_epochs: 3
