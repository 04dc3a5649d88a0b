"""An HMM whose emission is a neural net, trained by gradient on log p(x), without labels.

Each hidden state moves a point by its own nonlinear rule, which no table of means can express.
Usage: python scripts/examples/neural_hmm.py
"""

import torch
from torch import Tensor, nn

import gendisc_torch as gd


class NeuralHMM(nn.Module):
    """p(x[t] | state, x[t - 1]) is normal, about a mean that a net predicts for each state."""

    def __init__(self, num_states: int) -> None:
        super().__init__()
        self.means = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, num_states))
        self.log_scales, self.start = nn.Parameter(torch.zeros(num_states)), nn.Parameter(torch.zeros(num_states))
        self.transitions = nn.Parameter(2 * torch.eye(num_states))

    def forward(self, x: Tensor) -> gd.LinearChain[Tensor]:
        """Return the posterior over states. Every score is normalised, so its log partition is log p(x)."""
        normal = torch.distributions.Normal(self.means(x[:, :-1, None]), self.log_scales.exp())
        emissions = normal.log_prob(x[:, 1:, None])
        return gd.LinearChain(emissions, self.transitions.log_softmax(1), start=self.start.log_softmax(0))


def simulate(rows: int, length: int) -> tuple[Tensor, Tensor]:
    """Return series, and the states that made them, which change at one step in twenty."""
    states, x = (torch.rand(rows, length) < 0.05).cumsum(1) % 2, [torch.randn(rows)]
    for state in states.T:
        x.append((2 * x[-1]).sin().where(state == 0, -(2 * x[-1]).sin()) + 0.3 * torch.randn(rows))
    return torch.stack(x, 1), states


def main() -> None:
    torch.manual_seed(0)
    (x, _), (new_x, states), model = simulate(32, 100), simulate(32, 100), NeuralHMM(2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(300):
        optimizer.zero_grad()
        (-model(x).log_partition().mean()).backward()
        optimizer.step()
    table = gd.HMM(gd.emissions.Gaussian(1, 2)).fit(x[:, 1:, None], seed=0)
    for name, found in (("neural", model(new_x).decode()), ("Gaussian", table.decode(new_x[:, 1:, None]))):
        right = float((found == states).float().mean())
        print(f"{name} emission: {max(right, 1 - right):.3f} of the states found")  # their numbering is arbitrary


if __name__ == "__main__":
    main()
