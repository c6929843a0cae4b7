"""The module behind the saved fits of a module. It must stay as it is, or they would refuse it."""

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroSample


class Line(PyroModule):
    def __init__(self):
        super().__init__()
        self.slopes = torch.nn.Parameter(torch.full((5,), 0.1))
        self.sd = PyroSample(dist.HalfNormal(3.0).expand([2]).to_event(1))

    def forward(self):
        a, b, c, d, e = self.slopes
        x = pyro.sample("x", dist.Bernoulli(0.5))
        m = pyro.sample("m", dist.Normal(a + b * x, self.sd[0]))
        pyro.sample("v", dist.Normal(c + d * x + e * m, self.sd[1]))
