# Nguyen's scenarios 2 and 3, which differ in the rounds spent on unlearning, at the scale of nguyen-cifar10-late.yaml.
base: nguyen-cifar10-early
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
  - {method: federaser, interval: 2}
  - {method: flipping, rounds: 10}
  - {label: continue briefly, method: continue, rounds: 2}
  - {label: pga briefly, method: pga, rounds: 2, threshold: 4}
  - {label: federaser briefly, method: federaser, interval: 10}
  - {label: flipping briefly, method: flipping, rounds: 2}
noise_floor: false
