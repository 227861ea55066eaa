"""The adapter for ale-py's Atari games."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxreplay.train.adapters.gymnasium import GymnasiumAdapter
from jaxreplay.train.errors import UsageError, format_suggestion, translate_import_error
from jaxreplay.types import PyTree, Transition


class AtariAdapter(GymnasiumAdapter):
    """A `GymnasiumAdapter` whose observations are single greyscale frames, `[E, 84, 84]` uint8.

    Give the buffer `frame_stack=4`, and act on `push_frame(stack, env.obs, env.is_first)`.

    Args:
      name: A game, such as `"ALE/Pong-v5"`.
      num_envs: The number of games to run in parallel.
      life_loss: Whether a lost life terminates the episode, and so ends its frame stack. If the
        game continues, that step is also `truncated`.
      clip_rewards: Whether to clip rewards to [-1, 1].
      **options: For ale-py's vector environment, such as `repeat_action_probability`.

    Examples:
      >>> env = AtariAdapter("ALE/Pong-v5", num_envs=1)
      >>> env.reset(seed=0).shape
      (1, 84, 84)
    """

    def __init__(
        self,
        name: str,
        num_envs: int,
        *,
        life_loss: bool = False,
        clip_rewards: bool = False,
        **options: Any,
    ) -> None:
        with translate_import_error("atari"):
            import ale_py
            import gymnasium
        gymnasium.register_envs(ale_py)
        games = [game for game in gymnasium.registry if game.startswith("ALE/")]
        if name not in games and f"{name}-v5" not in games:
            raise UsageError(f"ale-py has no game {name!r}.{format_suggestion(name, games)}")
        # ale-py's `life_loss_info` means `life_loss`, but does not say whether the game is over.
        self.life_loss = bool(options.pop("life_loss_info", False) or life_loss)
        try:
            env = gymnasium.make_vec(
                name if name in games else f"{name}-v5",
                num_envs,
                stack_num=1,
                autoreset_mode="NextStep",
                reward_clipping=clip_rewards,
                **options,
            )
        except gymnasium.error.Error as error:
            raise UsageError(f"ale-py cannot create {name}: {error}") from error
        super().__init__(env)
        # In SameStep mode ale-py discards the last step's `info`, with its count of lives. It has
        # no Disabled mode, but an explicit reset pre-empts the autoreset of NextStep mode.
        self._autoreset_mode = "Disabled"
        frame = self.example.obs[0]
        self.example = self.example.replace(obs=frame, next_obs=frame)
        self.observation_space = gymnasium.spaces.Box(0, 255, frame.shape, frame.dtype)

    def step(self, action: PyTree) -> tuple[Transition, NDArray[np.bool_]]:
        """Returns the step, and the `mask` for `add`, which is always true."""
        previous_lives = None if self.obs is None else self.info["lives"].copy()
        step, mask = super().step(action)
        if self.life_loss:
            final_lives = self.info.get("final_info", self.info)["lives"]
            is_life_lost = np.where(self.is_first, final_lives, self.info["lives"]) < previous_lives
            # Both flags together tell `add` that the next episode starts from this `next_obs`.
            truncated = step.truncated | (is_life_lost & ~step.terminated)
            step = step.replace(terminated=step.terminated | is_life_lost, truncated=truncated)
            self.is_first = self.is_first | is_life_lost
        return step, mask

    def _convert_obs(self, obs: Any, batch_shape: tuple[int, ...]) -> PyTree:
        # Remove ale-py's stack axis, which has length 1.
        return super()._convert_obs(obs, batch_shape).squeeze(len(batch_shape))
