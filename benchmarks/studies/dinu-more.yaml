# Dinu's Table III for its other graphs and CIFAR-10, as in dinu.yaml but with fewer rounds.
base: dinu
set:
  transport: memory
  threads: 1
  rounds: 80
  data.root: $DATA
  data.train_size: 8000
  model.width: 16
  train: {lr: 0.1, batch_size: 32, augment: false, by_class: false}
  traces: {synthetic: {every: 16}, sketch: {scale: 0.05}}
  evaluation: {every: 5, samples: 300}
  events: [{round: 80, client: 8, action: leave}]
settings:
  mnist-4-regular: {graph.degree: 4}
  mnist-complete: {graph: {kind: complete, clients: 10}}
  cifar10-3-regular: &cifar {data.path: $DATA/cifar10-subset.npz, data.flip: true}
  cifar10-4-regular: {<<: *cifar, graph.degree: 4}
  cifar10-complete: {<<: *cifar, graph: {kind: complete, clients: 10}}
methods:
  - quickdrop
  - {method: quickdrop, label: quickdrop with ceiling, loss_ceiling: 5}
  - {method: sga, loss_ceiling: null}
  - rebuild
noise_floor: false
