"""The FedAvg job of versus_flower.py, as a Flower simulation. It runs in Flower's own environment."""

import json
import sys

import numpy as np
import textbook
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

DATA, JOB = sys.argv[1], json.loads(sys.argv[2])
client, server = ClientApp(), ServerApp()


def split(name):
    with np.load(DATA) as arrays:
        return torch.tensor(arrays[f"x_{name}"]), torch.tensor(arrays[f"y_{name}"])


def network(arrays=None):
    model = textbook.convnet(1, 10, JOB["width"])
    if arrays:
        model.load_state_dict(arrays.to_torch_state_dict())
    return model


@client.train()
def train(message, context):
    torch.set_num_threads(1)
    model, (x, y) = network(message.content["arrays"]), split(context.node_config["partition-id"])
    textbook.local_round(model, x, y, torch.randperm(len(y)).tolist(), JOB["batch_size"], JOB["lr"])
    reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(y)})}
    return Message(RecordDict(reply), reply_to=message)


@server.main()
def serve(grid, context):
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=JOB["clients"], min_available_nodes=JOB["clients"])
    result = strategy.start(grid, ArrayRecord(network().state_dict()), num_rounds=JOB["rounds"])
    x, y = split("test")
    with torch.no_grad():
        print("accuracy", float((network(result.arrays)(x).argmax(1) == y).float().mean()))


if __name__ == "__main__":
    run_simulation(server, client, JOB["clients"], backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}})
