# "An Empirical Study of Federated Unlearning", scenario 1 (late unlearning), at the published size.
rounds: 80
data: {name: mnist, root: data, partition: {kind: iid}}
graph: {clients: 5}
mixing: fedavg
model: {name: cnn}
train: {lr: 0.01, momentum: 0.9, batch_size: 128, local_steps: 100}
backdoor: {client: 0, fraction: 0.9, target: 9}
unlearning: {method: pga, rounds: 5}
evaluation: {every: 1}
events:
  - {round: 50, client: 0, action: leave}
  - {round: 65, client: 0, action: rejoin}
