"""A DQN in Flax: networks, heads, losses, target updates, an agent, and policy files."""

from jaxreplay._utils import records
from jaxreplay.dqn.agent import Agent, AgentState
from jaxreplay.dqn.convolutional import ImpalaCNN, MinAtarCNN, NatureCNN
from jaxreplay.dqn.encoders import MLP, Recurrent
from jaxreplay.dqn.heads import (
    Categorical,
    Head,
    HLGauss,
    Output,
    Quantile,
    Rescaled,
    Scalar,
    project,
)
from jaxreplay.dqn.losses import loss, sequence_loss
from jaxreplay.dqn.network import DQN, dueling
from jaxreplay.dqn.policy import Policy, epsilon_greedy
from jaxreplay.dqn.policy_file import load_policy, save_policy
from jaxreplay.dqn.q_network import Network
from jaxreplay.dqn.schedules import Schedule, as_schedule
from jaxreplay.dqn.td import LossInfo, Munchausen, categorical_loss, q_loss
from jaxreplay.dqn.updates import init_target, update_target

records.register_with_flax()

__all__ = [
    "DQN",
    "MLP",
    "Agent",
    "AgentState",
    "Categorical",
    "HLGauss",
    "Head",
    "ImpalaCNN",
    "LossInfo",
    "MinAtarCNN",
    "Munchausen",
    "NatureCNN",
    "Network",
    "Output",
    "Policy",
    "Quantile",
    "Recurrent",
    "Rescaled",
    "Scalar",
    "Schedule",
    "as_schedule",
    "categorical_loss",
    "dueling",
    "epsilon_greedy",
    "init_target",
    "load_policy",
    "loss",
    "project",
    "q_loss",
    "save_policy",
    "sequence_loss",
    "update_target",
]
