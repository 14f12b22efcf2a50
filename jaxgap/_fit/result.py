"""The result of `fit`, and its summary."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.loops import is_traced
from jaxgap._core.status import Status, list_marked
from jaxgap._fit.counterfactual import Counterfactual, counterfactual
from jaxgap._fit.frames import as_data_frame, intervals, p_values
from jaxgap._fit.held_out import HeldOut
from jaxgap._fit.reports import fixed_effects, predictions
from jaxgap._fit.sample import Model, Sample

# Above this relative gap, no cost of the model's form comes near explaining the observations.
FAR_FROM_OPTIMAL = 0.25
_MOST_LISTED = 30
_LOSSES = {"exact": "the exact gap", "entropic": "the entropic gap", "swap": "the swap loss"}
_LOSSES |= {"hinge": "the hinge loss", "perturbed": "the perturbed loss"}


class Fit(eqx.Module):
    """What `fit` found. Print it for a summary.

    Attributes:
        cost: The fitted cost model. After a failure, the best one seen, or NaN where a smooth fit
            found that there is no estimate.
        loss: The pooled loss at `cost`, or NaN after a failure. Under the default normalisation it
            equals `relative_gap`. It includes any penalty.
        status: A `Status` code.
        history: The loss after each step. Under `jit` and `vmap`, NaN pads it to `max_steps`.
        steps: How often the minimiser solved the observations.
        relative_gap: For the exact gap, the `relative_gap` at `cost`: 0 if the observations are
            optimal, and 1 if they lie halfway between the optimum and chance.
        unidentified: For a linear model, True for each parameter that the data cannot see, which
            is left at zero, or cannot tell from others, with which it shares its weight.
        standard_errors: What `standard_errors` gives, for a linear model fitted with
            `epsilon > 0` and no penalty to data whose kind is known. NaN where that would raise.
        loss_name: `"exact"`, `"hinge"`, `"perturbed"`, `"entropic"` or `"swap"`.
        shrinkage: The share of the statistical estimate in `cost`, where one was considered.
        held_out: A `HeldOut`, for a linear model on `Pairs`, or on three or more `Matching`s or
            `Decisions`.
        dropped_pairs: Under the hinge loss, True for each row whose pair seemed mislabelled.
        suboptimality: For a linear model, how far `loss` may lie above its minimum. Newton's
            method gives twice the fall that it last foresaw. Otherwise the only bound is `loss`.
        epsilon: That of a fit by Newton's method, which also gives the attributes below.
        covariance: Of the flattened parameters, where there are `standard_errors`.
        degrees_of_freedom: Those of Student's t, for intervals: the clusters less one, the cells
            left over for the residuals, or infinity.
        separated: True for each parameter that separation has left without an estimate. It is NaN.
        sample: For a table, a `Sample`: the rows that were used and dropped.

    Examples:
        >>> found = jg.fit(jg.DiagonalCost([1]), jg.Pairs([0, 1, 3], [5, 6, 9]))
        >>> float(found.loss), jg.Status(int(found.status)).name
        (0.0, 'OK')
    """

    cost: Any
    loss: Float[Array, ""]
    status: Int32[Array, ""]
    history: Float[Array, " steps"]
    steps: Int32[Array, ""]
    relative_gap: Float[Array, ""] | None = None
    unidentified: Bool[Array, "..."] | None = None
    names: tuple[str, ...] = eqx.field(static=True, default=())
    standard_errors: Any = None
    loss_name: str = eqx.field(static=True, default="exact")
    shrinkage: Float[Array, ""] | None = None
    held_out: HeldOut | None = None
    dropped_pairs: Bool[Array, "*batch n"] | None = None
    suboptimality: Float[Array, ""] | None = None
    epsilon: Float[Array, ""] | None = None
    covariance: Float[Array, "p p"] | None = None
    degrees_of_freedom: Float[Array, ""] | None = None
    separated: Bool[Array, "..."] | None = None
    sample: Sample | None = None

    def table(self, level: float = 0.95, *, backend: str = "pandas") -> Any:
        """The parameters as a data frame of the library `backend`, indexed by name in pandas.

        The columns are `estimate`, `std_error`, the interval from `lower` to `upper`, `p_value`,
        and a regression's `coefficient`, which is `-estimate / epsilon`. What is unknown is NaN.

        Raises:
            ValueError: For a model that is not linear, or a batch of fits.
        """
        if not self.names or np.ndim(self.status):
            raise ValueError("`table` needs one fit of a model that is linear in its parameters.")
        values, errors = np.ravel(self.cost.parameters).astype(float), self._errors()
        errors = np.nan * values if errors is None else errors.ravel().astype(float)
        columns = {"feature": np.array(self.names, object), "estimate": values}
        columns |= intervals(values, errors, self.degrees_of_freedom, level)
        columns["p_value"] = p_values(values, errors, self.degrees_of_freedom)
        columns["coefficient"] = -values / (np.nan if self.epsilon is None else float(self.epsilon))
        return as_data_frame(columns, backend, index="feature")

    def predict(self, observed: Any, *, backend: str = "pandas") -> Any:
        """The table that was fitted, in long form.

        Returns:
            A data frame with each allowed row's labels, its `observed` and `fitted` amounts, and
            whether it was `dropped`. Someone single has None for a partner.

        Raises:
            ValueError: If this is no smooth fit of that table.
        """
        return predictions(self._model(observed), observed, backend)

    def effects(self, observed: Any, *, backend: str = "pandas") -> dict[str, Any]:
        """The fixed effects of the table that was fitted, as terms of the log of its amounts.

        Only their sum in each row is identified. In each market, the origins' effects and the
        destinations' have the same mean, weighted by their amounts.

        Returns:
            A data frame for `"origin"`, `"destination"` and each further effect, with the labels
            and their `effect`. That is -inf for a label under which nothing moved.

        Raises:
            ValueError: If this is no smooth fit of that table.
        """
        return fixed_effects(self._model(observed), observed, backend)

    def counterfactual(
        self,
        observed: Any,
        changed: Any,
        *,
        elasticity: float = 1.0,
        reference: Any = None,
        level: float = 0.95,
        backend: str = "pandas",
    ) -> Counterfactual:
        """The flows and price indices if features changed, while the margins stayed as they are.

        Further effects keep their fitted values. The errors are those that the estimate's
        covariance causes, by differentiating through the solve.

        Args:
            observed: The `Flows` that were fitted.
            changed: The same table, built with other values of its features or offset.
            elasticity: The trade elasticity, sigma - 1, by which an effect is a log price index.
            reference: A destination whose price index stays as it is. By default, the two sides'
                indices change by the same mean, weighted by their amounts.
            level: That of the intervals.
            backend: The library of the data frames.

        Raises:
            ValueError: If the tables differ in their rows, or a feature that changes has no
                estimate.
        """
        options = elasticity, reference, self.degrees_of_freedom, level, backend
        return counterfactual(self._model(observed), observed, changed, *options)

    def _model(self, observed: Any) -> Model:
        if self.sample is None or self.epsilon is None or np.ndim(self.status) or self.status:
            raise ValueError(
                "This needs one successful fit of a linear model to a table, with `epsilon > 0` "
                "and no `ambiguity`, `optimizer` or `batch_size`."
            )
        return self.sample.model(self.cost, self.epsilon, observed)

    def __repr__(self) -> str:
        if is_traced(self) or np.shape(self.status) != () or not eqx.is_array(self.status):
            return eqx.tree_pformat(self)
        relative = "" if self.relative_gap is None else f", relative gap {self.relative_gap:.4g}"
        method, steps = _LOSSES[self.loss_name], f" after {int(self.steps)} steps"
        if self.shrinkage == 1:
            method, steps = "a statistical estimate (shrinkage 1)", ""
        elif self.shrinkage:
            method += f" with shrinkage {self.shrinkage:.2g}"
        status = Status(int(self.status)).name
        lines = [
            f"{type(self.cost).__name__} fitted by {method}: {status}{steps}",
            f"loss {float(self.loss):.4g}{relative}",
        ]
        if (held := self.held_out) is not None and self.status == Status.OK and held.group_size:
            found = f", in groups of {held.group_size:.3g}: {held.accuracy:.1%} matched"
            if held.exact is not None:
                found = f": {held.exact:.1%} predicted exactly, {held.accuracy:.1%} overlap"
            lines.append(
                f"held out{found} (chance {held.chance:.1%}), relative gap "
                f"{held.relative_gap:.2g} (chance: infinite)"
            )
        return "\n".join([*lines, *self._parameter_lines(), *self._notes()])

    def _parameter_lines(self) -> list[str]:
        if not self.names:
            return []
        values, errors = np.asarray(self.cost.parameters), self._errors()
        if errors is None and (values.ndim == 2 or values.size > _MOST_LISTED):
            return [_block(values)]
        if errors is not None and values.ndim == 2 and values.size > _MOST_LISTED:
            return [_block(values), "standard errors", _block(errors)]
        width, columns = max(map(len, self.names)), [values] + ([] if errors is None else [errors])
        return [f"  {'':<{width}} {'estimate':>11} {'std. error':>11}"] * (errors is not None) + [
            f"  {name:<{width}}" + "".join(f" {column.flat[k]:>11.4g}" for column in columns)
            for k, name in enumerate(self.names)
        ]

    def _errors(self) -> np.ndarray | None:
        if self.standard_errors is None:
            return None
        errors = np.asarray(self.standard_errors.parameters)
        return None if np.isnan(errors).all() else errors

    def _notes(self) -> list[str]:
        notes = []
        if self.unidentified is not None and self.unidentified.any():
            listed = list_marked(self.names, self.unidentified)
            notes.append(f"Not identified by the data: {listed}.")
        if self.status != Status.OK:
            return notes
        if self.sample is not None:
            notes += self._table_notes(self.sample)
        is_smooth = self.relative_gap is None and self.loss_name != "perturbed"
        if is_smooth and self.names and self._errors() is None:
            notes.append("No standard errors: `standard_errors` says what they need.")
        if self.dropped_pairs is not None and (count := int(self.dropped_pairs.sum())):
            notes.append(f"Pairs left out as far beyond the gate: {count} (see `dropped_pairs`).")
        is_bare = self.loss_name == "exact" and not self.shrinkage
        if self.held_out is not None and np.isnan(self.held_out.wrong_swaps):
            notes.append("Too few groups have rival pairs for a test against chance.")
        elif self.held_out is not None and not self.held_out.beats_chance:
            kind = "pairs" if self.held_out.exact is None else "decisions"
            cure = "Check that x[i] was matched with y[i], or get" if kind == "pairs" else "Get"
            notes.append(
                f"NO BETTER THAN CHANCE on held-out {kind}, as far as so many can show. {cure} "
                f"more {kind} or other features."
            )
        elif is_bare and (self.relative_gap or 0) > FAR_FROM_OPTIMAL:
            notes.append(
                "The observations are far from optimal even under this cost, so the exact gap is "
                "the wrong model and its answer may be extreme. Fit with epsilon > 0."
                + " If opposites attract, use BilinearCost."
                * (getattr(self.cost, "cone", "free") != "free")
            )
        return notes

    def _table_notes(self, sample: Sample) -> list[str]:
        used, dropped = int(sample.rows_used), int(sample.rows_dropped)
        why = f", and {dropped:,} empty ones dropped, which the model fits perfectly"
        notes = [
            "These are costs: a regression's coefficients have the opposite sign.",
            f"{used:,} rows used{why * (dropped > 0)}.",
        ]
        if self.separated is not None and self.separated.any():
            listed = list_marked(self.names, self.separated)
            notes.append(f"No estimate, because of separation: {listed}.")
        return notes


def _block(values: np.ndarray) -> str:
    return np.array2string(values, precision=4, threshold=100, max_line_width=100)
