# The methods that Nguyen leaves out, in its scenario 1 on MNIST, scaled down for two cores.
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
methods:
  - kd
  - ewc
  - hdus
  - negation
  - rebuild
seeds: [0]
noise_floor: false
