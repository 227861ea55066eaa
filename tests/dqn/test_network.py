import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import dqn
from jaxreplay.dqn.layers import PatchConv
from tests.dqn.batches import Identity, assert_close

KEY = jax.random.key(0)


def test_dueling_centres_over_actions_not_over_the_batch():
    params = {
        "actions": {"kernel": jnp.eye(2), "bias": jnp.zeros(2)},
        "value": {"kernel": jnp.zeros((2, 1)), "bias": jnp.zeros(1)},
    }
    out = dqn.DQN(2, Identity()).apply({"params": params}, np.array([[1, 3], [10, 30]]))
    assert out.q_values.tolist() == [[-1, 1], [-10, 10]]


@pytest.mark.slow
def test_with_atoms_the_value_stream_has_a_logit_for_each():
    net = dqn.DQN(3, Identity(), num_atoms=5, v_min=-2.0, v_max=2.0)
    obs = np.random.default_rng(0).normal(size=(4, 6))
    out, variables = jax.jit(net.init_with_output)(KEY, obs)
    assert_close(out.logits.mean(axis=1), obs @ variables["params"]["value"]["kernel"])
    assert_close(out.q_values, out.probs @ np.arange(-2.0, 3.0))
    assert_close(out.probs.sum(-1), np.ones((4, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("actions", [3, 40])
def test_a_row_s_output_does_not_depend_on_the_batch_s_size(actions):
    net = dqn.DQN(actions, Identity(), num_atoms=5, v_min=-2.0, v_max=2.0, noisy=True)
    obs = np.random.default_rng(0).normal(size=(9, 4))
    params = jax.jit(net.init)(KEY, obs)
    apply = jax.jit(lambda obs: net.apply(params, obs, rngs={"noise": KEY}).logits)
    assert_close(apply(obs)[:2], apply(obs[:2]))


def test_each_stream_has_separate_hidden_layers():
    net = dqn.DQN(3, Identity(), head_hidden=(7,))
    params = jax.eval_shape(net.init, KEY, np.ones((1, 2)))["params"]
    assert {name: layer["kernel"].shape for name, layer in params.items()} == {
        "actions_hidden_0": (2, 7),
        "actions": (7, 3),
        "value_hidden_0": (2, 7),
        "value": (7, 1),
    }


@pytest.mark.slow
def test_noise_averages_to_the_output_without_it():
    net, obs = dqn.DQN(2, Identity(), noisy=True), jnp.ones((1, 4))
    params = net.init(KEY, obs)
    samples = jax.jit(jax.vmap(lambda key: net.apply(params, obs, rngs={"noise": key}).q_values))(
        jax.random.split(KEY, 4000)
    )
    assert samples.std(axis=0).min() > 0.2
    np.testing.assert_allclose(samples.mean(axis=0), net.apply(params, obs).q_values, atol=0.05)


@pytest.mark.slow_except("4-2")
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 2), (8, 4)])
def test_the_patch_convolution_equals_flax_s(size, stride):
    x = jax.random.normal(KEY, (2, 13, 18, 3))
    layer, reference = PatchConv(5, size, stride), nn.Conv(5, (size, size), stride, padding="VALID")
    params = jax.tree.map(lambda leaf: leaf + 0.1, reference.init(KEY, x))

    def compute_results(layer):
        return jax.jit(jax.value_and_grad(lambda p, x: jnp.sin(layer.apply(p, x)).sum(), (0, 1)))(
            params, x
        )

    assert_close(compute_results(layer), compute_results(reference), 1e-4)
    assert_close(jax.jit(layer.apply)(params, x), reference.apply(params, x), 1e-4)


@pytest.mark.slow
def test_every_layout_of_a_stack_of_colour_images_gives_the_same_features():
    encoder = dqn.ImpalaCNN((2,), 4, layer_norm=True)
    stacks = np.random.default_rng(0).integers(256, size=(2, 2, 9, 8, 3), dtype=np.uint8)
    concatenated = np.concatenate([stacks[:, 0], stacks[:, 1]], axis=-1)
    features, params = jax.jit(encoder.init_with_output)(KEY, concatenated)
    assert not np.allclose(*features)
    for obs in (stacks, np.moveaxis(stacks, -1, 2), np.moveaxis(concatenated, -1, 1)):
        assert_close(jax.jit(encoder.apply)(params, obs), features)


@pytest.mark.slow_except("mlp")
@pytest.mark.parametrize(
    ("make_encoder", "shape"),
    [
        (lambda **x: dqn.MLP((8,), layer_norm=True, **x), (5,)),
        (lambda **x: dqn.MinAtarCNN(8, 8, True, pooled=8, **x), (5, 5, 2)),
        (lambda **x: dqn.NatureCNN(8, scale=1.0, **x), (36, 36, 1)),
        (lambda **x: dqn.ImpalaCNN((4,), 8, True, 1.0, **x), (4, 4, 1)),
        (lambda **x: dqn.Recurrent(dqn.MLP((8,), **x), 4, **x), (5,)),
    ],
    ids=["mlp", "minatar", "nature", "impala", "recurrent"],
)
def test_an_encoder_computes_in_bfloat16_with_float32_parameters(make_encoder, shape):
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(4, *shape)).astype(np.float32)
    reference, net = (dqn.DQN(3, make_encoder(dtype=x)) for x in (None, jnp.bfloat16))
    shapes = jax.eval_shape(net.init, KEY, obs)
    assert shapes == jax.eval_shape(reference.init, KEY, obs)
    params = jax.tree.map(
        lambda x: np.float32(rng.normal(size=x.shape) / np.prod(x.shape[:-1]) ** 0.5), shapes
    )

    def lower_gradient(net):
        def compute_loss(params):
            q_values = net.apply(params, obs, net.initial_carry(4)).q_values
            return q_values[:, 0].sum(), q_values

        with jax.numpy_dtype_promotion("strict"):
            return jax.jit(jax.grad(compute_loss, has_aux=True)).lower(params)

    lowered = lower_gradient(net)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", lowered.as_text())
    # Only the head's two layers, forward and backward, remain in float32.
    assert sum("bf16" not in line for line in products) <= 6 < len(products)
    assert any("bf16" in line for line in products)
    results = lowered.compile()(params), lower_gradient(reference).compile()(params)
    for actual, expected in zip(*results, strict=True):
        assert {x.dtype.name for x in jax.tree.leaves(actual)} == {"float32"}
        actual, expected = (
            np.concatenate([np.ravel(x) for x in jax.tree.leaves(y)]) for y in (actual, expected)
        )
        assert 0 < np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def test_an_integer_dtype_is_rejected():
    with pytest.raises(TypeError, match="dtype must be a float"):
        dqn.MLP(dtype=jnp.int8)


def test_layer_norm_makes_features_independent_of_the_input_s_scale():
    encoder, obs = dqn.MLP((8,), layer_norm=True), np.random.default_rng(0).normal(size=(1, 3))
    features, params = encoder.init_with_output(KEY, obs)
    assert_close(encoder.apply(params, 100 * obs), features, 1e-4)


def test_pooled_features_are_translation_invariant():
    grids = np.zeros((3, 10, 10, 1), bool)
    grids[0, 4, 4] = grids[1, 5, 4] = True
    encoder = dqn.MinAtarCNN(4, 8, pooled=4)
    params = jax.jit(encoder.init)(KEY, grids)
    params["params"]["Dense_0"]["kernel"] *= 0  # The position-dependent layer.
    original, shifted, empty = jax.jit(encoder.apply)(params, grids)
    assert_close(original, shifted)
    assert not np.allclose(original, empty)


def test_only_the_nature_cnn_divides_by_255():
    def get_max_first_layer_input(encoder, obs):
        inputs = []

        def record_input(call, args, kwargs, context):
            if isinstance(context.module, nn.Dense | PatchConv):
                inputs.append(args[0])
            return call(*args, **kwargs)

        with nn.intercept_methods(record_input):
            encoder.init(KEY, obs)
        return inputs[0].max()

    obs = np.full((1, 3, 36, 36), 255, np.uint8)
    encoders = (dqn.NatureCNN(4), dqn.MinAtarCNN(2, 4), dqn.MLP((4,)))
    largest = [
        jax.jit(get_max_first_layer_input, static_argnums=0)(encoder, obs) for encoder in encoders
    ]
    assert_close(largest, [1, 255, 255])


def test_the_mlp_scales_and_one_hot_encodes():
    encoder = dqn.MLP((), scale=(1, 1, 1, 2, 4), categories=(3, 0))
    features = encoder.apply({}, {"a": np.array([2]), "b": np.array([[1.0, 1.0]])})
    assert features.tolist() == [[0, 0, 1, 0.5, 0.25]]


def test_a_recurrent_network_resets_its_carry_at_an_episode_start():
    net, obs = dqn.DQN(2, dqn.Recurrent(Identity(), 3)), jnp.ones((2, 4))
    params, apply = jax.jit(net.init)(KEY, obs), jax.jit(net.apply)
    first = apply(params, obs, net.initial_carry(2), jnp.array([True, True]))
    second = apply(params, obs, first.carry, jnp.array([True, False]))
    assert (second.q_values == first.q_values).all(axis=1).tolist() == [True, False]
    with pytest.raises(ValueError, match="initial_carry"):
        net.apply(params, obs)


@pytest.mark.slow
def test_a_recurrent_encoder_flattens_its_torso_s_features():
    # With as many rows as the features have, broadcasting would mix the rows without an error.
    encoder, obs = dqn.Recurrent(Identity(), 3), np.arange(8.0).reshape(2, 2, 2) / 8
    rest = (encoder.initial_carry(2), jnp.ones(2, bool))
    expected, params = jax.jit(encoder.init_with_output)(KEY, obs.reshape(2, 4), *rest)
    assert_close(jax.jit(encoder.apply)(params, obs, *rest), expected)


@pytest.mark.parametrize(
    ("options", "obs", "message"),
    [
        ({"num_atoms": 51}, np.ones((1, 3)), "v_min < v_max"),
        ({"num_atoms": 51, "v_min": 1, "v_max": 1}, np.ones((1, 3)), "v_min < v_max"),
        ({"num_atoms": 0}, np.ones((1, 3)), "num_atoms must be"),
        ({"legal_actions": lambda obs: obs}, np.ones((1, 3)), "legal_actions returned"),
        ({}, np.ones(()), "batch axis"),
        ({"encoder": dqn.NatureCNN()}, np.ones((84, 84), np.uint8), "batch of images"),
        ({"encoder": dqn.NatureCNN()}, np.ones((1, 30, 30, 3), np.uint8), "too small"),
        ({"encoder": dqn.NatureCNN()}, np.ones((1, 4, 84, 84)), "unscaled"),
        ({"encoder": dqn.MinAtarCNN()}, np.ones((10, 10, 4)), r"\[B, H, W, C\]"),
    ],
)
def test_an_invalid_network_or_observation_is_rejected(options, obs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(dqn.DQN(2, **options).init, KEY, obs)


def test_head_learns_from_integer_features():
    class Uncast(nn.Module):
        def __call__(self, obs):
            return obs

    net, obs = dqn.DQN(2, Uncast(), dueling=False), np.array([[1, 2, 3], [10, 20, 30]], np.int32)
    grads = jax.grad(lambda params: net.apply(params, obs).q_values[:, 1].sum())(net.init(KEY, obs))
    assert grads["params"]["actions"]["kernel"].tolist() == [[0, 11], [0, 22], [0, 33]]
