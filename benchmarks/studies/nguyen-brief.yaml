# Nguyen's scenario 3 on MNIST, scaled down for two cores.
base: nguyen-mnist-late
set:
  transport: memory
  rounds: 40
  data.root: $DATA
  data.train_size: 3000
  data.reference: 500
  model.width: 8
  train.batch_size: 32
  traces: {record: [update_sum, update_norms, local_model], sketch: {scale: 0.1, steps: 25}}
  evaluation: {every: 2, samples: 500, audit_samples: 2000}
  events:
    - {round: 10, client: 0, action: leave}
    - {round: 25, client: 0, action: rejoin}
methods:
  - {method: continue, rounds: 1}
  - {method: pga, rounds: 1, threshold: 1.3}
  - {method: federaser, interval: 10}
  - {method: flipping, rounds: 1}
seeds: [0]
noise_floor: false
