# Dinu's Table III for MNIST on the 3-regular graph, scaled down for two cores.
base: dinu
set:
  transport: memory
  threads: 1
  rounds: 150
  data.root: $DATA
  data.train_size: 8000
  model.width: 16
  train: {lr: 0.1, batch_size: 32, augment: false, by_class: false}
  traces: {synthetic: {every: 16}, sketch: {scale: 0.05}}
  evaluation: {every: 5, samples: 300}
  events: [{round: 150, client: 8, action: leave}]
methods:
  - quickdrop
  - {method: quickdrop, label: quickdrop with ceiling, loss_ceiling: 5}
  - {method: sga, loss_ceiling: null}
  - rebuild
seeds: [0, 1, 2]
