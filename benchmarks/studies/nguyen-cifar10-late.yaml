# Nguyen's scenario 1 on a fifth of CIFAR-10. ResNet-18 would take two cores hours, so a small ConvNet stands in.
base: nguyen-cifar10-late
set:
  transport: memory
  threads: 1
  data.path: $DATA/cifar10-subset.npz
  model: {name: convnet, width: 16}
  train.batch_size: 32
  evaluation: {every: 1, samples: 200}
methods:
  - {method: continue, rounds: 10}
  - {method: pga, rounds: 10, threshold: 4}
  - {method: federaser, interval: 10}
  - {method: flipping, rounds: 10}
noise_floor: false
