"""Which of a PyTorch model's parameters are embeddings, and which is the output layer's."""

import pytest
import torch
from torch import nn

import ddprt.torch

HOOK = """
return function(bucket)
  for name, role in pairs(bucket:roles()) do bucket:log(name, role) end
end
"""


@pytest.mark.parametrize(
    ("classes", "is_tied", "of_last"),
    [(3, False, {"2.weight": "output"}), (5, False, {"2.weight": "embedding"}), (5, True, {})],
)
def test_a_hook_sees_the_roles(tmp_path, classes, is_tied, of_last):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, classes))
    if is_tied:
        model[2].weight = model[0].weight
    (tmp_path / "roles.lua").write_text(HOOK)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sync = ddprt.torch.attach(model, optimizer, hook=str(tmp_path / "roles.lua"))
    model(torch.tensor([0, 3])).sum().backward()
    optimizer.step()
    roles = {name: role for name, role in sync.metrics.items() if name.endswith((".weight", ".bias"))}
    assert roles == {"0.weight": "embedding"} | of_last
