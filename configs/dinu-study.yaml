# Dinu's Tables II and III and Figures 1 to 3: three methods on three graphs and two data sets.
base: dinu
settings:
  mnist-3-regular:
  mnist-4-regular: {graph.degree: 4}
  mnist-complete: {graph: {kind: complete, clients: 10}}
  cifar10-3-regular: {data.name: cifar10}
  cifar10-4-regular: {data.name: cifar10, graph.degree: 4}
  cifar10-complete: {data.name: cifar10, graph: {kind: complete, clients: 10}}
methods:
  - quickdrop
  - {method: sga, loss_ceiling: null}
  - rebuild
seeds: [0, 1, 2]
