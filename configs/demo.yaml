# Eight clients learn real digits by gossip. Client 3 teaches them a backdoor, and then leaves.
seed: 0
rounds: 34
data:
  name: mnist-5k
  partition: {kind: dirichlet, alpha: 0.5, typical: 3}
graph: {kind: regular, clients: 8, degree: 3}
model: {name: convnet, width: 16}
train: {lr: 0.1, batch_size: 32}
backdoor: {client: 3, fraction: 0.5, target: 9, size: 5}
traces:
  synthetic: {scale: 0.1}
  sketch: {scale: 0.1, steps: 25}
events:
  - {round: 32, client: 3, action: leave}
