# Nguyen's scenario 1 on MNIST (Tables 2 to 4), with this project's other methods beside the paper's.
base: nguyen-mnist-late
set: {data.reference: 500}
methods:
  - {method: continue, rounds: 5}
  - {method: pga, rounds: 5}
  - {method: federaser, interval: 10}
  - {method: flipping, rounds: 5}
  - kd
  - ewc
  - hdus
  - negation
  - rebuild
seeds: [0, 1, 2]
