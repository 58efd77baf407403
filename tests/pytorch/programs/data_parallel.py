"""Trains a small network on two ranks' data, with gradients averaged by Allreduce."""

import os
import time

import numpy as np
import torch
from mpi4py import MPI
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))
torch.set_num_threads(1)

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 1)
)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=20, gamma=0.7)
criterion = nn.MSELoss()

torch.manual_seed(1 + comm.rank)
features = torch.randn(48, 8)
loader = DataLoader(TensorDataset(features, features[:, :1] * features[:, 1:2]), 16, shuffle=True)

for epoch in range(150):
    model.train()
    running = 0.0
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = criterion(model(inputs), targets)
        loss.backward()
        for parameter in model.parameters():
            comm.Allreduce(MPI.IN_PLACE, parameter.grad.numpy())
            parameter.grad /= comm.size
        optimizer.step()
        running += loss.item()
    scheduler.step()
    if comm.rank == 0:
        with open("loss.csv", "a") as f:
            f.write(f"{epoch},{running!r}\n")
        if epoch % 50 == 0:
            print(f"epoch {epoch} loss {running:.4f}")
    time.sleep(pause)

weights = [tensor.double().flatten().numpy() for tensor in model.state_dict().values()]
np.save(f"weights{comm.rank}.npy", np.concatenate(weights))
