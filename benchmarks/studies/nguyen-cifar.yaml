# Nguyen's scenario 1 on CIFAR-10, scaled down for two cores.
base: nguyen-mnist-late
set:
  transport: memory
  rounds: 55
  data.root: $DATA
  data.train_size: 3000
  data.reference: 500
  model.width: 8
  train.batch_size: 32
  traces: {record: [update_sum, update_norms, local_model], sketch: {scale: 0.1, steps: 25}}
  evaluation: {every: 2, samples: 500, audit_samples: 2000}
  events:
    - {round: 25, client: 0, action: leave}
    - {round: 40, client: 0, action: rejoin}
settings:
  cifar10: {data.path: $DATA/cifar10-subset.npz, data.train_size: 2000, data.flip: true}
methods:
  - {method: continue, rounds: 5}
  - {method: pga, rounds: 5, threshold: 1.3}
  - {method: federaser, interval: 1, calibration: 0.2}
  - {method: flipping, rounds: 5}
seeds: [0]
noise_floor: false
