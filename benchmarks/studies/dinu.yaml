# Dinu's Table III for MNIST on the 3-regular graph, scaled down for two cores.
base: dinu
set:
  transport: memory
  rounds: 30
  data.root: $DATA
  data.train_size: 4000
  model.width: 16
  train: {lr: 0.1, batch_size: 32}
  traces: {synthetic: {every: 8}, sketch: {scale: 0.05, steps: 25}}
  evaluation: {every: 5, samples: 300, audit_samples: 500}
  events: [{round: 30, client: 8, action: leave}]
methods:
  - quickdrop
  - {method: quickdrop, label: quickdrop with ceiling, loss_ceiling: 5}
  - {method: sga, loss_ceiling: null}
  - {method: rebuild, steps: 200}
seeds: [0, 1, 2]
