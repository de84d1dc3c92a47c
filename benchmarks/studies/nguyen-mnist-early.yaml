# Nguyen's scenarios 2 and 3, which differ in the rounds spent on unlearning, at the scale of nguyen-mnist-late.yaml.
base: nguyen-mnist-early
set:
  transport: memory
  threads: 1
  data.root: $DATA
  data.train_size: 15000
  model.width: 8
  train.batch_size: 32
  evaluation: {every: 1, samples: 200}
methods:
  - {method: continue, rounds: 5}
  - {method: pga, rounds: 5}
  - {method: federaser, interval: 2}
  - {method: flipping, rounds: 5}
  - {label: continue briefly, method: continue, rounds: 1}
  - {label: pga briefly, method: pga, rounds: 1}
  - {label: federaser briefly, method: federaser, interval: 10}
  - {label: flipping briefly, method: flipping, rounds: 1}
noise_floor: false
