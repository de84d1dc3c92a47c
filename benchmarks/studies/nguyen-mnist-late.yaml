# Nguyen's scenario 1 on MNIST with a quarter of the samples, batch and width, so with as many steps.
base: nguyen-mnist-late
set:
  transport: memory
  threads: 1
  data.root: $DATA
  data.train_size: 15000
  data.reference: 500
  model.width: 8
  train.batch_size: 32
  evaluation: {every: 1, samples: 200}
methods:
  - {method: continue, rounds: 5}
  - {method: pga, rounds: 5}
  - {method: federaser, interval: 10}
  - {method: flipping, rounds: 5}
  # The methods that the paper leaves out stop before the return.
  - method: kd
    set: &no-return {rounds: 65, events: [{round: 50, client: 0, action: leave}], evaluation.every: 5}
  - {method: ewc, set: *no-return}
  - {method: hdus, set: *no-return}
  - {method: negation, set: *no-return}
  - {method: rebuild, set: *no-return}
seeds: [0, 1, 2]
noise_floor: false
