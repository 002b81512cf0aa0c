"""The computations of a run, as functions of a recipe and a mesh: create, sample, train and evaluate."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.stages import Lowered

from trainer.checkpoints.integrity import State
from trainer.data.sources.storage import IN_PLACE, Storage
from trainer.data.tokenization.tokenizer import MAX_STOP_IDS
from trainer.kernels.fallback import Fallback
from trainer.models.abstract_model import AbstractModel, shardings_of
from trainer.models.adapters import Weights, trainable, with_overrides, with_zero_adapters
from trainer.models.decoder import PLAIN, SCORER, Variant
from trainer.models.sampling import Sampling, completed_rows
from trainer.runtime.compile_cache import Compile, Lower, compile_anew
from trainer.runtime.cpu_schedule import donated
from trainer.sharding import constrain, spec_of
from trainer.spec.estimates.strategies import resolved_on
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.step import StepSpec
from trainer.spec.tasks import FROZEN_MODELS
from trainer.tasks.objective import Batch, Term, Totals, is_trained, rows_after
from trainer.tasks.registry import encoding_of, objective_of
from trainer.tasks.terms import OwnLoss, z_loss
from trainer.training.accumulation import accumulate, microbatches, summed_gradients
from trainer.training.compiled_settings import compiled_settings
from trainer.training.optimizer import build_optimizer
from trainer.training.own_optimizer import OwnOptimizer
from trainer.training.state import StateLayout


class Votes(NamedTuple):
    """Each host's flags. The step ORs them, so hosts agree on a stop or a save with no extra collective."""

    was_signalled: bool
    has_more_data: bool
    is_time_to_save: bool = False
    lacks_next_batch: bool = False
    has_data_after_next: bool = False
    cannot_run_ahead: bool = False
    is_slow: bool = False  # If so, the hosts check for signals again after this step.

    @property
    def needs_no_pause(self) -> bool:
        """Whether, by all hosts' votes, the step after the next may start before the next has been read."""
        needs_pause = self.was_signalled or self.is_time_to_save or self.cannot_run_ahead
        return self.has_data_after_next and not needs_pause


class StepFunctions:
    """Builds a run's programs. It needs no devices until one runs, so it can compile for an absent TPU.

    For the `trace_` methods an `AbstractMesh` will do, and what they return lowers without libtpu.
    """

    def __init__(
        self,
        recipe: StepSpec,
        vocab_size: int,
        mesh: Mesh,
        compile: Compile = compile_anew,
        storage: Storage = IN_PLACE,
        fallback: Fallback | None = None,
    ) -> None:
        """`storage` has the user's own code. `fallback` retries a failed compile with other kernel sizes."""
        recipe = resolved_on(recipe, vocab_size, dict(mesh.shape), mesh.abstract_mesh.abstract_device)
        if not recipe.own_code:
            recipe = compiled_settings(recipe)
        self.mesh, self._recipe, self._compile, self._fallback = mesh, recipe, compile, fallback
        self._first_sizes = fallback.sizes if fallback else None
        precision = recipe.train.precision
        self.model = AbstractModel(recipe.model, vocab_size, Variant.of(recipe), precision, mesh, storage)
        self.frozen = {name: self._frozen_model(name, model) for name, model in recipe.frozen_models.items()}
        self._own_loss = OwnLoss(recipe.train, storage) if recipe.train.loss else None
        self._own_optimizer = OwnOptimizer(recipe.optimizer, storage) if recipe.optimizer.factory else None
        terms: list[Term] = [functools.partial(z_loss, recipe.train.z_loss)] if recipe.train.z_loss else []
        self._objective = objective_of(recipe, terms + ([self._own_loss] if self._own_loss else []))
        self._optimizer = build_optimizer(recipe.optimizer, self.model.axes, self._own_optimizer)
        self._traced_step: jax.stages.Traced | None = None
        self.layout = StateLayout(recipe, self.model, self.frozen, self._optimizer)
        self.abstract_state = self.layout.abstract
        self.batch_sharding = self._sharding("batch", None)
        self.votes_sharding = self._sharding("devices", None)
        rows = recipe.train.batch_size * recipe.group_size
        self._abstract_batch = self._abstract_fields(rows, recipe.row_length)
        if recipe.has_rollouts:
            self._abstract_batch["rewards"] = self._abstract((rows, 1), jnp.float32, "batch", None)

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.abstract_state["weights"]))

    @property
    def local_experts(self) -> list[int]:
        """The experts of which this process's devices hold any part."""
        if not (count := self._recipe.model.experts):
            return []
        shards = self._sharding("experts").addressable_devices_indices_map((count,)).values()
        return sorted({expert for index in shards if index for expert in range(count)[index[0]]})

    def create_state(self, loaded: Mapping[str, Weights] | None = None) -> State:
        """Add to the `loaded` weights the rest of the state, with values that do not depend on the mesh."""
        weights = dict(loaded or {})
        types = jax.tree.map(lambda array: (array.shape, array.dtype, array.sharding), weights)
        create = self._compiled(f"create from {types}", lambda: self.layout.trace_creation(weights).lower())
        return with_overrides(create(weights), weights)

    def check_own_code(self) -> None:
        """Trace the step, to raise early for a mistake in the user's code. Every process must call this."""
        if not self._recipe.own_code:
            return
        with jax.set_mesh(self.mesh):
            self._traced_step = self.trace_train_step()
        if self._own_optimizer:
            self._own_optimizer.check_descends(trainable(self.model.abstract, self._recipe.lora))

    def compile_train_step(self) -> jax.stages.Compiled:
        """Compile `(state, batch, learning rate, votes) -> (state, metrics)`, which consumes the state.

        `votes` has one row of `Votes` for each device, and `metrics["votes"]` is their OR. With
        `train.skip_spikes`, the last argument is `SpikeGuard.limits`. Frozen weights come back in the
        buffers that they came in.
        """

        def lower() -> Lowered:
            with self._explaining_own_code():
                return (self._traced_step or self.trace_train_step()).lower()

        return self._compiled("train", lower)

    def trace_train_step(self) -> jax.stages.Traced:
        rate = self._abstract((), jnp.float32)
        votes = self._abstract((self.mesh.size, len(Votes._fields)), jnp.bool_, "devices", None)
        results = shardings_of(self.abstract_state), self._sharding()
        step = jax.jit(self._train, donate_argnums=donated(self.mesh, 0), out_shardings=results)
        limits = [self._abstract((2,), jnp.float32)] if self._recipe.train.skip_spikes else []
        with self.model.tracing(), self._explaining_own_code():
            return step.trace(self.abstract_state, self._abstract_batch, rate, votes, *limits)

    def compile_evaluation(self) -> jax.stages.Compiled:
        """Compile `(state, batch) -> (summed loss, its count, tokens, summed metrics)`."""
        return self._compiled("evaluate", lambda: self.trace_evaluation().lower())

    def trace_evaluation(self) -> jax.stages.Traced:
        evaluate = jax.jit(self._evaluate, out_shardings=self._sharding())
        with self.model.tracing():
            return evaluate.trace(self.abstract_state, self._abstract_batch)

    def compile_rollout(self) -> jax.stages.Compiled:
        """Compile `(weights, prompts, stop ids, number) -> rows`, where `number` seeds the sampling."""
        return self._compiled("roll out", lambda: self.trace_rollout().lower())

    def trace_rollout(self) -> jax.stages.Traced:
        prompts = self._abstract_fields(self._recipe.train.batch_size, self._recipe.input_length)
        small = self._abstract((MAX_STOP_IDS,), jnp.int32), self._abstract((), jnp.uint32)
        with self.model.tracing():
            roll_out = jax.jit(self._roll_out, out_shardings=self.batch_sharding)
            return roll_out.trace(self.model.abstract, prompts, *small)

    def _compiled(self, name: str, lower: Lower) -> jax.stages.Compiled:
        def at_current_sizes() -> jax.stages.Compiled:
            sizes = self._fallback.sizes if self._fallback else None
            if sizes != self._first_sizes:
                self._traced_step = None
            # The cache finds a program by this description, without tracing it. The user's own code may
            # depend on anything, so only its trace can tell what it computes.
            description = repr([name, sizes, self._recipe, self.model.vocab_size])
            with jax.set_mesh(self.mesh):
                return self._compile(lower, None if self._recipe.own_code else description)

        return self._fallback.attempt("Compiling", at_current_sizes) if self._fallback else at_current_sizes()

    @contextlib.contextmanager
    def _explaining_own_code(self) -> Iterator[None]:
        """Explain errors that arise after the user's function has returned, such as in its gradient."""
        with contextlib.ExitStack() as stack:
            for part in filter(None, [self.model.own_layer, self._own_loss, self._own_optimizer]):
                stack.enter_context(part.code.reporting_errors(only_user_code=True))
            yield

    def _frozen_model(self, name: str, settings: Model) -> AbstractModel:
        frozen, model = FROZEN_MODELS[name], self.model
        if not frozen.key:
            return model.as_frozen()
        variant = SCORER if frozen.is_scorer else PLAIN
        vocab_size = settings.vocab_size or model.vocab_size
        return AbstractModel(
            settings, vocab_size, variant, self._recipe.train.precision, self.mesh, model.storage
        ).as_frozen()

    def _roll_out(self, weights: Weights, prompts: Batch, stop_ids: Array, number: Array) -> Batch:
        recipe = self._recipe
        size = recipe.group_size
        groups = {name: constrain(rows.repeat(size, 0), "batch", None) for name, rows in prompts.items()}
        key = jax.random.fold_in(jax.random.key(~recipe.train.seed), number)  # `~` avoids the weights' key.
        sampling = Sampling(recipe.rl.max_new_tokens, recipe.rl.temperature)
        return completed_rows(self.model.bind(weights), groups, stop_ids, key, sampling)

    def _train(
        self, state: State, batch: Batch, rate: Array, votes: Array, limits: Array | None = None
    ) -> tuple[State, dict[str, Any]]:
        batch, lora = self._annotated(state, batch), self._recipe.lora
        count, tokens = self._objective.count(batch), (batch["segments"] > 0).sum()
        trained_tokens = is_trained(batch).sum()
        scale = 1 / jnp.maximum(count, 1)
        shardings = shardings_of(trainable(self.model.abstract, lora))

        def loss(trained: Weights, rows: Batch) -> tuple[Array, Totals]:
            totals = self._objective.totals(self.model.bind(with_overrides(state["weights"], trained)), rows)
            router_loss = self._router_loss(totals) * (count / jnp.maximum(tokens, 1))
            extra_loss = totals.added * (count / jnp.maximum(trained_tokens, 1))
            return totals.loss + router_loss + extra_loss, totals

        def update(before: tuple[Weights, Any], _: None = None) -> tuple[Any, Any]:
            trained, optimizer = before
            # The decoder would make this cast layer by layer, and so stack the gradients in float32.
            # The user's loss may read the weights, which it must get unrounded.
            like = trained if self._own_loss else trainable(self.model.as_frozen().abstract, lora)
            cast = _in_types(trained, like)

            def gradients_of(rows: Batch) -> tuple[Weights, Totals]:
                gradients, totals = jax.grad(loss, has_aux=True)(cast, rows)
                return _in_types(gradients, trained), totals

            gradients, totals = summed_gradients(
                gradients_of, batch, self._recipe.train.accumulation, shardings, self.model.dtype
            )
            gradients = jax.tree.map(lambda gradient: gradient * scale, gradients)
            directions, optimizer = self._optimizer.update(gradients, optimizer, trained)
            trained = jax.tree.map(lambda weight, direction: weight - rate * direction, trained, directions)
            return (trained, optimizer), (totals, optax.tree.norm(gradients))

        start = trainable(state["weights"], lora), state["optimizer"]
        if self._recipe.has_rollouts and self._recipe.rl.updates > 1:
            (trained, optimizer), by_update = jax.lax.scan(update, start, length=self._recipe.rl.updates)
            totals, norm = jax.tree.map(lambda values: values.mean(axis=0), by_update)
        else:
            (trained, optimizer), (totals, norm) = update(start)
        metrics = {
            "loss": totals.loss * scale,
            "tokens": tokens,
            "gradient_norm": norm,
            "votes": votes.any(axis=0),
            "task_metrics": totals.metrics,
        }
        if limits is not None:
            is_normal = jnp.isfinite(metrics["loss"]) & (metrics["loss"] <= limits[0]) & (norm <= limits[1])
            trained, optimizer = optax.tree.where(is_normal, (trained, optimizer), start)
            metrics["was_skipped"] = ~is_normal
        if totals.routers is not None:
            metrics["routers"] = totals.routers
        return state | {"weights": with_overrides(state["weights"], trained), "optimizer": optimizer}, metrics

    def _router_loss(self, totals: Totals) -> Array | float:
        """Return the routers' losses, summed over the tokens and averaged over the layers."""
        if (routers := totals.routers) is None:
            return 0.0
        model = self._recipe.model
        return (model.balance_loss * routers.balance + model.router_z_loss * routers.z).mean()

    def _evaluate(self, state: State, batch: Batch) -> tuple[Array, Array, Array, dict[str, Array]]:
        batch, weights = self._annotated(state, batch), state["weights"]

        def totals_of(rows: Batch) -> Totals:
            return self._objective.totals(self.model.bind(weights), rows)

        totals = accumulate(totals_of, batch, self._recipe.train.accumulation)
        return totals.loss, self._objective.count(batch), (batch["segments"] > 0).sum(), totals.metrics

    def _annotated(self, state: State, batch: Batch) -> Batch:
        """Return the batch with the fields that the objective adds."""

        def annotate(rows: Batch) -> Batch:
            # With LoRA the state holds no reference model, since zeroing the adapters gives it.
            frozen = {
                name: model.bind(state.get(name) or with_zero_adapters(state["weights"]))
                for name, model in self.frozen.items()
            }
            return self._objective.annotate(self.model.bind(state["weights"]), frozen, rows)

        added = jax.lax.map(annotate, microbatches(batch, self._recipe.train.accumulation))
        fields = {name: rows.swapaxes(0, 1).reshape(-1, rows.shape[-1]) for name, rows in added.items()}
        batch = {**rows_after(fields, batch), **fields}
        return {**batch, **self._objective.compare(batch)}

    def _sharding(self, *axes: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, spec_of(*axes))

    def _abstract(self, shape: tuple[int, ...], dtype: Any, *axes: str | None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._sharding(*axes))

    def _abstract_fields(self, *shape: int) -> dict[str, jax.ShapeDtypeStruct]:
        names = encoding_of(self._recipe.task).fields
        return dict.fromkeys(names, self._abstract(shape, jnp.int32, "batch", None))


def _in_types(arrays: Weights, like: Weights) -> Weights:
    return jax.tree.map(lambda array, other: array.astype(other.dtype), arrays, like)
