# Dinu's Table III for its other graphs and CIFAR-10, scaled down for two cores.
base: dinu
set:
  transport: memory
  rounds: 30
  data.root: $DATA
  data.train_size: 4000
  model.width: 16
  train: {lr: 0.1, batch_size: 32}
  traces: {synthetic: {every: 24}}
  evaluation: {every: 5, samples: 300, audit_samples: 500}
  events: [{round: 30, client: 8, action: leave}]
settings:
  mnist-4-regular: {graph.degree: 4}
  mnist-complete: {graph: {kind: complete, clients: 10}}
  cifar10-3-regular: {data.path: $DATA/cifar10-subset.npz, data.flip: true, data.train_size: 2400}
  cifar10-4-regular: {data.path: $DATA/cifar10-subset.npz, data.flip: true, data.train_size: 2400, graph.degree: 4}
  cifar10-complete: {data.path: $DATA/cifar10-subset.npz, data.flip: true, data.train_size: 2400, graph: {kind: complete, clients: 10}}
methods:
  - quickdrop
  - {method: sga, loss_ceiling: null}
noise_floor: false
