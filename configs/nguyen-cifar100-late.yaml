# "An Empirical Study of Federated Unlearning", scenario 1 (late unlearning), at the published size.
# The paper gives CIFAR-100's schedule only in its supplement; this is CIFAR-10's.
rounds: 160
data: {name: cifar100, root: data, partition: {kind: iid}}
graph: {clients: 5}
mixing: fedavg
model: {name: resnet18}
train: {lr: 0.01, momentum: 0.9, batch_size: 128, local_steps: 100}
backdoor: {client: 0, fraction: 0.9, target: 99}
unlearning: {method: pga, rounds: 10}
evaluation: {every: 1}
events:
  - {round: 100, client: 0, action: leave}
  - {round: 130, client: 0, action: rejoin}
