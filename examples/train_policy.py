"""Trains a recurrent policy to remember a cue, by policy gradients, with `resets`.

An episode shows one of four cues at its first step, and rewards naming it at its last. Episodes
differ in length and follow one another, so they begin anywhere within a rollout.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical

from highway_ext import LSTM

CUES, SHORTEST, LONGEST = 4, 3, 8
ENVIRONMENTS, STEPS, HIDDEN = 32, 32, 32

State = tuple[Tensor, Tensor] | None


class Environments:
    """A batch of games, each of which starts its next episode as soon as one ends."""

    def __init__(self) -> None:
        self.cues = torch.zeros(ENVIRONMENTS, dtype=torch.int64)
        self.steps_left = torch.zeros(ENVIRONMENTS, dtype=torch.int64)

    def observe(self) -> tuple[Tensor, Tensor]:
        """Returns the observations, and which of them begin an episode."""
        begins = self.steps_left == 0
        self.cues = torch.randint_like(self.cues, CUES).where(begins, self.cues)
        self.steps_left += begins * torch.randint_like(self.cues, SHORTEST, LONGEST + 1)
        return (F.one_hot(self.cues, CUES) * begins[:, None]).float(), begins

    def act(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rewards, and which episodes have ended."""
        self.steps_left -= 1
        ends = self.steps_left == 0
        return (ends & (actions == self.cues)).float(), ends


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = LSTM(CUES, HIDDEN), nn.Linear(HIDDEN, CUES)

    def forward(self, seen: Tensor, state: State, begins: Tensor) -> tuple[Categorical, State]:
        memory, state = self.lstm(seen, state, resets=begins)
        return Categorical(logits=self.head(memory)), state


@torch.no_grad()
def roll_out(policy: Policy, games: Environments, state: State) -> tuple[list[Tensor], State]:
    """Plays step by step. Returns observations, beginnings, actions, rewards and ends."""
    steps = []
    for _ in range(STEPS):
        seen, begins = games.observe()
        choices, state = policy(seen[None], state, begins[None])
        actions = choices.sample()[0]
        steps.append((seen, begins, actions, *games.act(actions)))
    return [torch.stack(column) for column in zip(*steps, strict=True)], state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=100, help="rollouts (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="random seed (default: %(default)s)")
    args = parser.parse_args()
    if args.updates < 1:
        parser.error(f"--updates is {args.updates}, but at least 1 is expected")
    torch.manual_seed(args.seed)

    policy, games, state = Policy(), Environments(), None
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    for update in range(1, args.updates + 1):
        (seen, begins, actions, rewards, ends), reached = roll_out(policy, games, state)
        choices, _ = policy(seen, state, begins)  # One call replays every episode of the rollout.
        score = rewards[ends].mean()
        loss = -(choices.log_prob(actions) * (rewards - score))[ends].mean()
        optimizer.zero_grad()
        (loss - 0.05 * choices.entropy()[ends].mean()).backward()
        optimizer.step()
        state = reached
        if update % 10 == 0 or update in (1, args.updates):
            print(f"update {update:3}: {score.item():.1%} right", flush=True)


if __name__ == "__main__":
    main()
